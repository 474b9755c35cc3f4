"""Admits calls to a server. It refuses them while the model loads, the queue is full or the server is stopping."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager

from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import OverloadedError, UnavailableError
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.multimodel.model_set import ModelSet, OneModel
from vattn.runtime.scheduling.request import Request

CountRequests = Callable[[Sequence[Generation]], None]


class Gate:
    """HTTP and gRPC share one, on one asyncio loop. `max_running` requests can run at once, and the others wait."""

    def __init__(self, limits: ServerLimits, max_running: int = 0) -> None:
        self.limits = limits
        self.loaded: ModelSet | None = None
        self.draining = False
        self.calls = 0  # The calls that are in progress.
        self._capacity = max_running + limits.max_waiting_requests
        # Large calls cannot fill these places, so one client's many prompts do not lock the others out.
        self._reserved = limits.max_waiting_requests // 16
        self._multi_request_calls: dict[object, list[Request]] = {}
        self._extra_requests = 0  # The requests of those calls, apart from the one that each call counts as.
        self._model_queues: list[Gate] = []  # With several models, each has a queue, so that none can fill another's.

    def open(self, loaded: Frontend | ModelSet) -> "Gate":
        """Start to admit calls, now that the models are loaded. Any thread may call this."""
        models = loaded if isinstance(loaded, ModelSet) else OneModel(loaded)
        if len(models.frontends) > 1:
            self._model_queues = [Gate(self.limits).open(each) for each in models.frontends]
        max_waiting = self.limits.max_waiting_requests
        self._capacity = sum(each.engine.limits.max_num_seqs + max_waiting for each in models.frontends)
        self.loaded = models
        return self

    @property
    def models(self) -> ModelSet:
        if self.loaded is None:
            raise UnavailableError("The model is loading.")
        return self.loaded

    @property
    def frontend(self) -> Frontend:
        """The first model's."""
        return self.models.frontends[0]

    def check_live(self) -> None:
        """Raise if only a restart would help."""
        if self.loaded and (error := self.loaded.error):
            raise UnavailableError(str(error))

    def check_ready(self) -> None:
        """Raise if a load balancer should send requests elsewhere. A recovering engine would only make them wait."""
        self._check_not_draining()
        self.check_live()
        if all(each.engine.recovering or each.engine.error for each in self.models.frontends):
            raise UnavailableError("The engine is replacing its workers.")

    @contextlib.contextmanager
    def enter(self) -> Iterator[CountRequests]:
        """Admit a call for the length of the block.

        It counts as one request until its generations are passed to the function that this yields. If the queue has
        any room then, all of them get in, so a call that is larger than the queue can still run.
        """
        self._check_not_draining()
        self._check_capacity(self.calls, max_extra=self._capacity - self._reserved)
        call = object()

        def count_requests(generations: Sequence[Generation]) -> None:
            if len(requests := [request for each in generations for request in each.requests]) > 1:
                self._check_capacity(self.calls - 1, max_extra=self._capacity)
                self._set_requests(call, requests)

        self.calls += 1
        try:
            yield count_requests
        finally:
            self.calls -= 1
            self._set_requests(call, [])

    def use_model(self, index: int, count_requests: CountRequests) -> AbstractAsyncContextManager[CountRequests]:
        """For a call that has entered: wait until its model is awake, and keep it so for the length of the block.

        This takes the function that `enter` yielded, and yields the one to use in its place.
        """
        return self._enter_model_queue(index) if self._model_queues else contextlib.nullcontext(count_requests)

    @contextlib.asynccontextmanager
    async def _enter_model_queue(self, index: int) -> AsyncIterator[CountRequests]:
        with self._model_queues[index].enter() as count_requests:
            async with self.models.hold(index) as track_requests:

                def count_and_track(generations: Sequence[Generation]) -> None:
                    count_requests(generations)
                    track_requests(generations)

                yield count_and_track

    def _check_not_draining(self) -> None:
        if self.draining:
            raise UnavailableError("The server is stopping.")

    def _set_requests(self, call: object, requests: list[Request]) -> None:
        if counted := self._multi_request_calls.pop(call, None):
            self._extra_requests -= len(counted) - 1
        if len(requests) > 1:
            self._multi_request_calls[call] = requests
            self._extra_requests += len(requests) - 1

    def _check_capacity(self, other_calls: int, max_extra: int) -> None:
        """Raise if the queue is full, counting at most `max_extra` of the extra requests."""
        # Finding the requests that have finished takes time, so it is done only when it could change the answer.
        if other_calls < self._capacity <= other_calls + min(self._extra_requests, max_extra):
            for call, requests in list(self._multi_request_calls.items()):
                self._set_requests(call, [request for request in requests if not request.finish_reason])
        if other_calls + min(self._extra_requests, max_extra) >= self._capacity:
            raise OverloadedError(
                f"The server's queue of {self.limits.max_waiting_requests} requests is full. "
                "Try again later, or raise --max-waiting-requests."
            )
