"""Counts how often workers were lost while they computed a request, to find a request that kills them."""

import weakref
from collections.abc import Iterable

from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep

LOSSES_TO_SUSPECT = 2  # a request that was in flight at this many losses, with no token between them, must run alone


class Losses:
    """Replicas share one, so a request's count follows it. Only the engine that has a request writes its entry."""

    def __init__(self) -> None:
        self.num_failed_requests = 0  # suspects that killed the workers while they ran alone
        # Each request's length, and the losses that it saw at that length.
        self._counts: weakref.WeakKeyDictionary[Request, tuple[int, int]] = weakref.WeakKeyDictionary()

    def record(self, in_flight: Iterable[ScheduledStep]) -> None:
        for request in {request for scheduled in in_flight for request in scheduled.requests}:
            self._counts[request] = request.committed_length, self._count(request) + 1

    def is_suspect(self, request: Request) -> bool:
        return self._count(request) >= LOSSES_TO_SUSPECT

    def _count(self, request: Request) -> int:
        length, losses = self._counts.get(request, (0, 0))
        return losses if length == request.committed_length and not request.finish_reason else 0
