"""One of the engines of --data-parallel-size. When it loses its workers, it hands its requests to the others."""

import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.core import Engine
from vattn.runtime.engine.losses import Losses
from vattn.runtime.engine.startup import open_ledger
from vattn.runtime.errors import EngineError
from vattn.runtime.executors.base import Executor
from vattn.runtime.scheduling.request import Request

log = logging.getLogger(__name__)


@dataclass
class ReplicaSet:
    """What the replicas share.

    Only its owner's thread may change a request. So an abort is written to `endings` before the owner is looked up, and
    a new owner is written to `owners` before it reads `endings`. One of the two then sees the other, with no lock.
    """

    route: Callable[[Sequence[Request]], None]  # finds an owner for the requests of one call, without waiting
    replicas: list["Replica"] = field(default_factory=list)
    # A request's owner is None while it is being routed.
    owners: weakref.WeakKeyDictionary[Request, "Replica | None"] = field(default_factory=weakref.WeakKeyDictionary)
    endings: weakref.WeakKeyDictionary[Request, str] = field(default_factory=weakref.WeakKeyDictionary)
    losses: Losses = field(default_factory=Losses)


class Replica(Engine):
    def __init__(self, config: EngineConfig, executor: Executor, shared: ReplicaSet) -> None:
        self._config, self._shared = config, shared
        self._num_taken = self._num_queued = 0  # they differ by the requests that are still in the inbox
        self._is_closing = False
        super().__init__(config, executor, shared.losses)

    @property
    def is_ready(self) -> bool:
        return not (self.error or self.recovering or self.is_sleeping or self.weights.refusal)

    @property
    def is_paused(self) -> bool:
        return bool(self._held.reasons)

    @property
    def load(self) -> int:
        """The number of its unfinished requests."""
        in_inbox, scheduler = self._num_taken - self._num_queued, self._scheduler
        return in_inbox + len(self._held) + len(scheduler.waiting) + len(scheduler.running)

    @property
    def cache_id(self) -> tuple["Replica", int]:
        """It changes with the workers, since new ones have nothing cached."""
        return self, self._scheduler.stats.restarts

    def take(self, requests: Sequence[Request]) -> bool:
        """Become the owner of one call's requests. It returns False if this replica has stopped."""
        with self._accepting:
            if self.error:
                return False
            self._shared.owners.update(dict.fromkeys(requests, self))
            self._num_taken += len(requests)
            return self._post(functools.partial(self._queue_taken, requests))

    def finish_if_owned(self, request: Request) -> None:
        """End a request that is in `endings`. If it has moved on by the time that this is read, its new owner does."""

        def finish() -> None:
            if self._shared.owners[request] is self:
                self._scheduler.finish(request, self._shared.endings[request])

        self._post(finish)

    def begin_closing(self, error: EngineError) -> None:
        """`close` then waits for the end, so that all replicas can stop their workers at the same time."""
        self._is_closing = True
        self._stop(error)

    # The rest runs on the engine's thread.

    def _queue_taken(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if reason := self._shared.endings.get(request):
                self._scheduler.finish(request, reason)
        if self._held.reasons == {"update"}:  # It is too late for those that have begun to end on the old weights.
            begun = [request for request in requests if request.committed_length > request.prompt_length]
            self._refuse(begun, "This request's workers were lost just before a weight update. Send it again.")
        self._queue(requests)
        self._num_queued += len(requests)

    def _serve_callers(self) -> None:
        """Without workers every request is in the queue, and it stays there only until some other replica is ready."""
        self._read_inbox()
        has_no_workers = self.recovering and not self._scheduler.isolated
        if has_no_workers and any(each.is_ready for each in self._shared.replicas):
            self._hand_over()
        super()._serve_callers()

    def _fail_requests(self) -> None:
        try:
            others = sum(not each.error for each in self._shared.replicas)
            if others and not self._is_closing:
                self._shared.losses.record(self._in_flight)
                self._scheduler.start_over(open_ledger(self._config, self._executor.config.model, self._executor.info))
                self._hand_over()
                for call in self._held.release():
                    self._shared.route(call)
                log.warning("A replica has stopped for good. Replicas that go on: %d.", others)
        finally:
            super()._fail_requests()

    def _hand_over(self) -> None:
        """Suspects stay, or a request that kills workers would go on to kill those of every replica."""
        for requests in self._scheduler.waiting.take_calls(stays=self._shared.losses.is_suspect):
            self._shared.route(requests)
