"""One engine with its workers. Only the gateway calls it."""

import asyncio
import contextlib
import gc
import weakref
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from ray import serve

from vattn.deploy.serve.engines import ReplicaFullError
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.grpc.service import InferenceService
from vattn.runtime.api.http.service import LocalService
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import OverloadedError, VattnError
from vattn.runtime.frontend.async_llm import AsyncLLM

# Ray takes far longer over a message than the engine over a token, so a busy replica sends several tokens in one.
MESSAGES_PER_SECOND = 500
LONGEST_PAUSE_SECONDS = 0.5


class Replica(AsyncLLM):
    """A method is named "service.method". vattn's errors go back as values: Serve would log and wrap raised ones."""

    def __init__(self, settings: dict[str, Any], model_names: Sequence[str], limits: ServerLimits) -> None:
        super().__init__(**settings)
        gate = Gate(limits).open(self._frontend)  # the gateway's counts calls, not their choices
        self._id = serve.get_replica_context().replica_id.unique_id
        self._services = {
            "http": LocalService(model_names, gate, self._id),
            "grpc": InferenceService(model_names, gate),
            "python": self,
        }
        self._streams = 0
        self._calls = weakref.WeakValueDictionary[str, asyncio.Task[Any]]()  # by ticket
        gc.freeze()

    async def call(self, name: str, *args: Any, ticket: str = "", **hints: Any) -> Any:
        """`ticket` is for `drop`, and `hints` are for the router."""
        if ticket and (task := asyncio.current_task()):
            self._calls[ticket] = task
        try:
            return await self._method(name)(*args)
        except VattnError as error:
            return self._signed(error)

    async def call_stream(self, name: str, *args: Any, ticket: str, **hints: Any) -> AsyncGenerator[list[Any], None]:
        """What the method yields, in batches."""
        ready: list[Any] = []
        news = asyncio.Event()

        async def collect() -> None:
            try:
                async with contextlib.aclosing(self._method(name)(*args)) as items:
                    async for item in items:
                        ready.append(item)
                        news.set()
            except VattnError as error:
                ready.append(self._signed(error))

        self._calls[ticket] = collecting = asyncio.create_task(collect())
        collecting.add_done_callback(lambda _: news.set())
        self._streams += 1
        try:
            while ready or not collecting.done():
                await news.wait()
                news.clear()
                if batch := ready[:]:
                    ready.clear()
                    yield batch
                    await asyncio.wait([collecting], timeout=self._pause())
            collecting.result()
        finally:
            self._streams -= 1
            collecting.cancel()

    async def drop(self, tickets: list[str]) -> None:
        """Cancel those of the calls that run here."""
        for ticket in tickets:
            if task := self._calls.get(ticket):
                task.cancel()

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, so one that is recovering passes."""
        if error := self._frontend.engine.error:
            raise RuntimeError(str(error))

    def __del__(self) -> None:
        if hasattr(self, "_frontend"):
            self.close()

    def _method(self, name: str) -> Any:
        service, method = name.split(".")
        return getattr(self._services[service], method)

    def _signed(self, error: VattnError) -> VattnError:
        if isinstance(error, OverloadedError):
            error = ReplicaFullError(str(error))
            error.replica = self._id
        return error

    def _pause(self) -> float:
        return min(self._streams / MESSAGES_PER_SECOND, LONGEST_PAUSE_SECONDS)
