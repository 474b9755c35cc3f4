"""A server's state. It counts the requests that were taken on, and turns more away while it cannot take them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import OverloadedError, UnavailableError
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.scheduling.request import Request

Claim = Callable[[Sequence[Generation]], None]


class Gate:
    """For one asyncio loop, on which HTTP and gRPC share it. `batch` requests can run at once; the others wait."""

    def __init__(self, limits: ServerLimits, batch: int = 0) -> None:
        self.limits = limits
        self.loaded: Frontend | None = None
        self.draining = False
        self.calls = 0  # that are open
        self._room = batch + limits.max_waiting_requests
        self._several: dict[object, list[Request]] = {}  # of the calls that have more than one request
        self._further = 0  # their requests, beyond one for each call

    def open(self, frontend: Frontend) -> "Gate":
        """The model is loaded. Any thread may say so."""
        self._room = frontend.engine.limits.max_num_seqs + self.limits.max_waiting_requests
        self.loaded = frontend
        return self

    @property
    def frontend(self) -> Frontend:
        if self.loaded is None:
            raise UnavailableError("The model is loading.")
        return self.loaded

    def check_live(self) -> None:
        """Raise if only a restart would help."""
        if self.loaded and (error := self.loaded.engine.error):
            raise UnavailableError(str(error))

    def check_ready(self) -> None:
        """Raise if a load balancer should send requests elsewhere. A recovering engine would only make them wait."""
        self._check_open()
        self.check_live()
        if self.frontend.engine.recovering:
            raise UnavailableError("The engine is replacing its workers.")

    @contextlib.contextmanager
    def enter(self) -> Iterator[Claim]:
        """A call counts as one request until it claims its generations. While there is any room, all of them get in."""
        self._check_open()
        self._check_room(own=0)
        call = object()

        def claim(generations: Sequence[Generation]) -> None:
            if len(requests := [request for each in generations for request in each.requests]) > 1:
                self._check_room(own=1)  # other large calls may have entered beside it
                self._hold(call, requests)

        self.calls += 1
        try:
            yield claim
        finally:
            self.calls -= 1
            self._hold(call, [])

    def _check_open(self) -> None:
        if self.draining:
            raise UnavailableError("The server is stopping.")

    def _hold(self, call: object, requests: list[Request]) -> None:
        if held := self._several.pop(call, None):
            self._further -= len(held) - 1
        if len(requests) > 1:
            self._several[call] = requests
            self._further += len(requests) - 1

    def _check_room(self, own: int) -> None:
        others = self.calls - own
        if others < self._room <= others + self._further:  # only now is it worth finding out which have finished
            for call, requests in list(self._several.items()):
                self._hold(call, [request for request in requests if not request.finish_reason])
        if others + self._further >= self._room:
            raise OverloadedError(
                f"The server's queue of {self.limits.max_waiting_requests} requests is full. "
                "Try again later, or raise --max-waiting-requests."
            )
