"""The driver's loop: schedule, send, record. Token ids in and out, on a thread of its own."""

import copy
import functools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import EngineError
from vattn.runtime.group import WorkerGroup
from vattn.runtime.request import Request
from vattn.runtime.scheduler import Limits, Scheduled, Scheduler
from vattn.runtime.startup import context_limit, open_ledger
from vattn.runtime.stats import Stats

log = logging.getLogger(__name__)
T = TypeVar("T")

STEPS_IN_FLIGHT = 2
POLL_SECONDS = 0.05  # with nothing to run: how often to ask again for memory, or whether a neighbour needs some
HEARTBEAT_SECONDS = 1.0  # with nothing to hold either: how often to see that the workers are there


class Engine:
    """Any thread may call it. It owns `group`."""

    def __init__(self, config: EngineConfig, group: WorkerGroup) -> None:
        try:
            ledger = open_ledger(config, group.info)
            self.max_model_len = context_limit(config, group.config.max_model_len, ledger)
        except BaseException:
            group.close()
            raise
        settings = group.config
        self.limits = Limits(
            settings.max_num_seqs, settings.max_num_batched_tokens, settings.model.vocab_size, group.info.decode_tile
        )
        self.error: EngineError | None = None  # why it has stopped
        self._group, self._idle_seconds = group, config.kv_cache_idle_seconds
        self._scheduler = Scheduler(ledger, self.limits, config.enable_prefix_caching)
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        # Nothing enters the inbox after `error` is set. Re-entrant, since a collected stream aborts its request.
        self._accepting = threading.RLock()
        self._thread = threading.Thread(target=self._main, name="vattn-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        if not self._post(lambda: self._scheduler.add(*requests)):
            raise EngineError(str(self.error))

    def finish(self, requests: Sequence[Request], reason: str = "abort") -> None:
        """End requests early. Their memory is free from the next step on."""
        for request in (request for request in requests if not request.finish_reason):
            self._post(functools.partial(self._scheduler.finish, request, reason))

    def stats(self) -> Stats:
        """A copy, taken without waiting for the step that is running."""
        stats = copy.copy(self._scheduler.stats)
        stats.finished = stats.finished.copy()
        return copy.deepcopy(stats)

    def reset_prefix_cache(self) -> None:
        def reset() -> None:
            self._scheduler.slots.reset()
            self._scheduler.stats.peak_mapped_bytes = self._scheduler.stats.peak_running_bytes = 0

        self._call(reset)

    def close(self) -> None:
        """Fail what has not finished, stop the workers and give all memory back."""
        self._stop(EngineError("The engine is closed."))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, work: Callable[[], object]) -> bool:
        with self._accepting:
            if not self.error:
                self._inbox.put(work)
            return not self.error

    def _call(self, work: Callable[[], T]) -> T:
        """Run `work` between two steps."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        if not self._post(run):
            raise EngineError(str(self.error))
        return future.result()

    def _stop(self, error: EngineError) -> None:
        with self._accepting:
            self.error = self.error or error
            self._inbox.put(lambda: None)

    def _main(self) -> None:
        try:
            self._loop()
        except BaseException as cause:
            log.error("The engine has failed: %s", cause, exc_info=not isinstance(cause, EngineError))
            self._stop(EngineError(f"The engine has failed: {cause or type(cause).__name__}"))
        self._read_inbox()
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            request.error, request.finish_reason = self.error, "error"
            request.notify()
        self._scheduler.stats.running = self._scheduler.stats.waiting = 0
        try:
            self._group.close()
        except Exception as cause:
            log.warning("The workers did not close cleanly: %s", cause)

    def _loop(self) -> None:
        scheduler, group = self._scheduler, self._group
        in_flight: deque[Scheduled] = deque()
        busy_at, memory_low, poll = time.monotonic(), False, False
        while not self.error:
            self._read_inbox()
            busy = bool(scheduler.running or scheduler.waiting)
            if busy:
                busy_at = time.monotonic()
            shed = memory_low or (not busy and time.monotonic() - busy_at >= self._idle_seconds)
            while len(in_flight) < STEPS_IN_FLIGHT and (scheduled := scheduler.schedule(shed=shed, force=poll)):
                group.send(scheduled.step)
                in_flight.append(scheduled)
                poll = False
            if in_flight:
                result = group.receive()
                scheduler.record(in_flight.popleft(), result)
                memory_low = result.memory_low
                continue
            try:
                self._inbox.get(timeout=POLL_SECONDS if busy or scheduler.ledger.idle_bytes else HEARTBEAT_SECONDS)()
            except queue.Empty:
                poll = True

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()
