"""The models of a server, as HTTP and gRPC use them. There is one implementation here, and one in `switcher.py`."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from vattn.runtime.engine.held_requests import PauseMode
from vattn.runtime.errors import EngineError, UnavailableError
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.multimodel.reports import SharingReport

TrackRequests = Callable[[Sequence[Generation]], None]


class ModelFailedError(UnavailableError):
    """One of several models has failed for good, or cannot wake. Nothing of the call has run."""


class ModelSet(ABC):
    """Owns the models' engines. A model is given by its index, and None stands for all of them."""

    def __init__(self, frontends: Sequence[Frontend]) -> None:
        self.frontends = frontends

    @property
    def error(self) -> EngineError | None:
        """Why the server is of no more use, once every model has failed."""
        errors = [each.engine.error for each in self.frontends]
        return EngineError(" ".join(dict.fromkeys(map(str, errors)))) if all(errors) else None

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for each in self.frontends:
                stack.callback(each.close)

    async def reset_prefix_cache(self, index: int | None) -> None:
        """Of all models, those that have failed are left out."""
        engines = [each.engine for each in self.frontends if not each.engine.error or self.error]
        for engine in engines if index is None else [self.frontends[index].engine]:
            await asyncio.to_thread(engine.reset_prefix_cache)

    @abstractmethod
    def check_ready(self, index: int) -> None:
        """Raise EngineError if a call to the model would be refused."""

    @abstractmethod
    def hold(self, index: int) -> AbstractAsyncContextManager[TrackRequests]:
        """Wait until the model is awake, and keep it so for the length of the block.

        If the call's generations are passed to the function that this yields, the model may sleep as soon as they have
        finished. Then a client that reads slowly keeps no other model waiting.
        """

    @abstractmethod
    async def sleep(self, index: int | None, level: int | None = None, mode: PauseMode = "wait") -> None:
        """By default, let the running calls finish, free the memory, and refuse calls until `wake_up`."""

    @abstractmethod
    async def wake_up(self, index: int | None, tags: Sequence[str] | None = None) -> None: ...

    @abstractmethod
    async def pause(self, mode: PauseMode, clear_cache: bool) -> None: ...

    @abstractmethod
    def is_sleeping(self, index: int | None) -> bool:
        """Whether calls are refused because of `sleep`."""

    @abstractmethod
    def report(self) -> SharingReport | None:
        """Who holds what, if there are several models."""


class OneModel(ModelSet):
    """A model that is alone. It sleeps only when it is told to."""

    def __init__(self, frontend: Frontend) -> None:
        super().__init__([frontend])
        self._engine, self._controls = frontend.engine, frontend.controls

    def check_ready(self, index: int) -> None:
        self._engine.check_ready()

    def hold(self, index: int) -> AbstractAsyncContextManager[TrackRequests]:
        return contextlib.nullcontext(lambda _: None)

    async def sleep(self, index: int | None, level: int | None = None, mode: PauseMode = "wait") -> None:
        await asyncio.to_thread(self._controls.sleep, level, mode)

    async def wake_up(self, index: int | None, tags: Sequence[str] | None = None) -> None:
        await asyncio.to_thread(self._controls.wake_up, tags)

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        await asyncio.to_thread(self._controls.pause, mode, clear_cache)

    def is_sleeping(self, index: int | None) -> bool:
        return self._controls.is_sleeping

    def report(self) -> None:
        return None
