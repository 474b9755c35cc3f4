"""The requests that an engine keeps from its scheduler, while it is paused or its weights are being updated."""

from collections.abc import Iterator, Sequence
from typing import Literal

from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler

HoldReason = Literal["pause", "sleep", "update"]
PauseMode = Literal["abort", "wait", "keep"]  # what becomes of the requests that the engine has already


class HeldRequests:
    """Only the engine's loop changes it."""

    def __init__(self) -> None:
        self.reasons: set[HoldReason] = set()  # new requests are held while there is any
        self.wants_all = False  # no step is scheduled until `take_all` has run
        self.calls: list[Sequence[Request]] = []

    def __len__(self) -> int:
        return sum(map(len, self.calls))

    def __iter__(self) -> Iterator[Request]:
        return (request for call in self.calls for request in call if not request.finish_reason)

    def take_all(self, scheduler: Scheduler) -> None:
        """No step may be in flight. The running requests' K and V stay in the prefix cache, as after a preemption."""
        scheduler.isolate(None)
        self.calls[:0], self.wants_all = scheduler.waiting.take_calls(), False

    def release(self) -> list[Sequence[Request]]:
        calls, self.calls = self.calls, []
        return calls
