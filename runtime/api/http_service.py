"""What the HTTP routes do, apart from any transport. Under Ray Serve it runs in another process than the routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from vattn.runtime.api import openai_api
from vattn.runtime.api.openai_body import parse_json
from vattn.runtime.api.openai_call import Call, to_json
from vattn.runtime.errors import UnavailableError
from vattn.runtime.following import complete, follow
from vattn.runtime.frontend import Frontend
from vattn.runtime.stats import Stats

TEXT_ROUTES = {"/tokenize": openai_api.tokenize, "/detokenize": openai_api.detokenize}


class HttpService(Protocol):
    """One engine, or all the replicas of a deployment."""

    def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        """One JSON document, or server-sent events. A refusal is raised before either. Closing it aborts the work."""

    async def check_health(self) -> None:
        """Raises EngineError if no request could run."""

    async def stats(self) -> dict[str, Stats]:
        """By the name of the engine."""

    async def reset_prefix_cache(self) -> None: ...

    async def sleep(self) -> None: ...

    async def wake_up(self) -> None: ...

    async def is_sleeping(self) -> bool: ...


class LocalService:
    """The `HttpService` of an engine in this process."""

    def __init__(self, frontend: Frontend, model_names: Sequence[str], engine_name: str = "0") -> None:
        self._frontend, self._model_names, self._engine_name = frontend, model_names, engine_name
        self._started = int(time.time())

    async def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        frontend, names = self._frontend, self._model_names
        if path == "/v1/models":
            yield to_json(openai_api.model_list(frontend, names, self._started))
        elif path in TEXT_ROUTES:
            yield await asyncio.to_thread(lambda: to_json(TEXT_ROUTES[path](frontend, parse_json(body), names)))
        elif (call := await asyncio.to_thread(self._prepare, path, body, request_id)).stream:
            async with contextlib.aclosing(follow(frontend, call.generations)) as pieces:
                async for nth, piece in pieces:
                    yield call.events(nth, piece)
            yield call.last_events()
        else:
            results = await complete(frontend, call.generations)
            yield await asyncio.to_thread(lambda: to_json(call.response(results)))

    async def check_health(self) -> None:
        if error := self._frontend.engine.error:
            raise UnavailableError(str(error))

    async def stats(self) -> dict[str, Stats]:
        return {self._engine_name: self._frontend.engine.stats()}

    async def reset_prefix_cache(self) -> None:
        await asyncio.to_thread(self._frontend.engine.reset_prefix_cache)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._frontend.engine.sleep)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._frontend.engine.wake_up)

    async def is_sleeping(self) -> bool:
        return self._frontend.engine.is_sleeping

    def _prepare(self, path: str, body: bytes, request_id: str | None) -> Call:
        return openai_api.prepare_call(self._frontend, path, parse_json(body), self._model_names, request_id)
