"""--data-parallel-size: several engines behind the interface of one.

Each replica has its own scheduler, thread and worker processes. A request is the same object on whichever replica runs
it, so its reader notices nothing when it moves: to the new replica it is only a request that was preempted.
"""

import contextlib
import logging
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

from vattn.kvmem.serial import SerialThread
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.core import POLL_SECONDS
from vattn.runtime.engine.replica import Replica, ReplicaSet
from vattn.runtime.engine.routing import PrefixTable, prefix_hashes
from vattn.runtime.errors import EngineError
from vattn.runtime.executors.base import Executor
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.stats import Histogram, Stats

log = logging.getLogger(__name__)

# The statistics that are the same for all, and have no total.
SIZES_OF_THE_MODEL = ("token_bytes", "state_bytes", "weight_bytes")


class DataParallelEngine:
    """It has `Engine`'s methods, and owns `executors`. It works for as long as one replica does."""

    def __init__(self, config: EngineConfig, executors: Sequence[Executor]) -> None:
        self._shared = ReplicaSet(self._route_later)
        self.replicas = self._shared.replicas
        self._by_prefix = config.enable_prefix_caching
        self._table = PrefixTable[tuple[Replica, int]]()
        self._closed: EngineError | None = None
        self._is_refusing = False  # from the moment that it is told to sleep
        self._accepting = threading.RLock()
        self._changing_sleep = threading.Lock()
        # Only this thread uses the table. On a server's event loop, hashing a large call would pause every stream.
        self._router = SerialThread("vattn-router")
        with contextlib.ExitStack() as on_failure:
            for executor in executors:
                on_failure.callback(executor.close)
            on_failure.callback(self.close)
            for executor in executors:
                self.replicas.append(Replica(config, executor, self._shared))
            on_failure.pop_all()
        self.max_model_len = min(each.max_model_len for each in self.replicas)
        max_num_seqs = sum(each.limits.max_num_seqs for each in self.replicas)
        self.limits = replace(self.replicas[0].limits, max_num_seqs=max_num_seqs)

    @property
    def error(self) -> EngineError | None:
        if self._closed or self._live_replicas():
            return self._closed
        return EngineError(" ".join(str(each.error) for each in self.replicas))

    @property
    def recovering(self) -> bool:
        """Whether a request would have to wait for new workers."""
        return any(each.recovering for each in self.replicas) and not any(each.is_ready for each in self.replicas)

    @property
    def is_sleeping(self) -> bool:
        live = self._live_replicas()
        return self._is_refusing or (bool(live) and all(each.is_sleeping for each in live))

    def check_ready(self) -> None:
        if self.error or self.is_sleeping:
            raise EngineError(str(self.error or "The engine is asleep; wake it up first."))
        refusals = [each.refusal for each in self._live_replicas()]
        if refusals and all(refusals):
            raise EngineError(str(refusals[0]))

    def submit(self, requests: Sequence[Request]) -> None:
        with self._accepting:
            self.check_ready()
            self._route_later(requests)

    def finish(self, requests: Sequence[Request], reason: str = "abort") -> None:
        for request in (request for request in requests if not request.finish_reason):
            self._shared.endings.setdefault(request, reason)
            if owner := self._shared.owners.get(request):
                owner.finish_if_owned(request)

    def stats(self) -> Stats:
        """The totals. A peak is the sum of the replicas' peaks."""
        total, *others = (each.stats() for each in self.replicas)
        for other in others:
            _add_stats(total, other)
        return total

    def reset_prefix_cache(self) -> None:
        self._router.submit(self._table.keep_only, [])
        self._on_all(Replica.reset_prefix_cache)

    def sleep(self, level: int | None = None) -> None:
        """No replica sleeps before all requests have finished, since it may yet have to take over another's."""
        with self._changing_sleep:
            with self._accepting:
                self._is_refusing = True
            for reference in self._shared.owners.keyrefs():
                while (request := reference()) and not request.finish_reason and not self._holds(request):
                    time.sleep(POLL_SECONDS)
            self._router.submit(self._table.keep_only, [])
            self._on_all(lambda replica: replica.sleep(level))

    def wake_up(self, only_weights: bool = False) -> None:
        """If a replica cannot wake, this raises. Those that woke take requests, and the next call tries the rest."""
        with self._changing_sleep:
            try:
                self._on_all(lambda replica: replica.wake_up(only_weights))
            finally:
                self._is_refusing = False

    def close(self) -> None:
        with self._accepting:
            self._closed = error = EngineError("The engine is closed.")
        for replica in self.replicas:
            replica.begin_closing(error)
        for replica in self.replicas:
            replica.close()
        self._router.stop()

    def _holds(self, request: Request) -> bool:
        """Whether a request waits for the end of a pause."""
        owner = self._shared.owners.get(request)
        return bool(owner and owner.is_paused)

    def _live_replicas(self) -> list[Replica]:
        return [each for each in self.replicas if not each.error]

    def _on_all(self, method: Callable[[Replica], None]) -> None:
        """Call a method of all replicas at once. One that has stopped for good does not count, unless all have."""
        with ThreadPoolExecutor(len(self.replicas), "vattn-replicas") as threads:
            calls = [threads.submit(method, each) for each in self.replicas]
        if error := self.error:
            raise EngineError(str(error))
        for number, (replica, call) in enumerate(zip(self.replicas, calls, strict=True)):
            if (cause := call.exception()) and not replica.error:
                raise EngineError(f"On replica {number}: {cause}") from cause

    def _route_later(self, requests: Sequence[Request]) -> None:
        self._shared.owners.update(dict.fromkeys(requests))
        self._router.submit(self._route, requests)

    # The rest runs on the router's thread.

    def _route(self, requests: Sequence[Request]) -> None:
        """Give each request an owner, or else fail it, since its reader would otherwise wait for ever."""
        try:
            while requests:  # a replica that has stopped meanwhile refuses its part
                parts = self._divide(requests, self._usable_replicas())
                requests = [each for replica, part in parts.items() if not replica.take(part) for each in part]
        except Exception as cause:
            if not isinstance(cause, EngineError):
                log.exception("Routing has failed.")
            for request in requests:
                request.engine_error, request.finish_reason = EngineError(str(cause)), "error"
                request.notify()

    def _usable_replicas(self) -> list[Replica]:
        """Those that are ready, or else those at which a request can wait for new workers."""
        awake = [each for each in self._live_replicas() if not each.is_sleeping]
        if not awake:
            raise EngineError(str(self.error or "The replicas that were awake have failed; wake the others up."))
        awake = [each for each in awake if not each.weights.refusal] or awake
        return [each for each in awake if not each.recovering] or awake

    def _divide(self, requests: Sequence[Request], replicas: list[Replica]) -> dict[Replica, list[Request]]:
        """Each prompt is routed by itself. Its choices stay together, since they share its cache."""
        prompts: dict[int, list[Request]] = {}
        for request in requests:
            prompts.setdefault(id(request.choices), []).append(request)
        loads, parts = {each.cache_id: each.load for each in replicas}, dict[Replica, list[Request]]()
        self._table.keep_only(list(loads))
        for choices in prompts.values():
            first = choices[0]
            tokens = array("i", first.prompt_key) if first.prompt_key else first.tokens
            adapter = first.adapter.digest if first.adapter else b""
            prefix = prefix_hashes(tokens, first.params.cache_salt, adapter) if self._by_prefix else []
            can_run = {key: load for key, load in loads.items() if load < key[0].limits.max_num_seqs}
            chosen = self._table.rank(prefix, can_run or loads)[0]
            self._table.record(chosen, prefix)
            loads[chosen] += len(choices)
            parts.setdefault(chosen[0], []).extend(choices)
        return parts


def _add_stats(total: Stats, other: Stats) -> None:
    for name in (each.name for each in fields(Stats) if each.name not in SIZES_OF_THE_MODEL):
        ours, theirs = getattr(total, name), getattr(other, name)
        if isinstance(ours, Histogram):
            ours.counts = [a + b for a, b in zip(ours.counts, theirs.counts, strict=True)]
            ours.total += theirs.total
        elif isinstance(ours, list):
            ours[:] = [a + b for a, b in zip(ours, theirs, strict=True)]
        else:
            setattr(total, name, ours + theirs)
