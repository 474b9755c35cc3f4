"""What the HTTP routes do, apart from any transport. Under Ray Serve it runs in another process than the routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.limits import check_nesting
from vattn.runtime.api.common.thread_offload import apart
from vattn.runtime.api.http.status import status_of
from vattn.runtime.api.openai import api as openai_api
from vattn.runtime.api.openai.body import parse_json
from vattn.runtime.api.openai.call import Call, to_json
from vattn.runtime.frontend.streaming import collect_outputs, is_large, stream_outputs
from vattn.runtime.scheduling.stats import Stats

TEXT_ROUTES = {"/tokenize": openai_api.tokenize, "/detokenize": openai_api.detokenize}


class HttpService(Protocol):
    """One engine, or all the replicas of a deployment."""

    def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        """One JSON document, or server-sent events. A refusal is raised before either. Closing it aborts the work."""

    async def check_health(self) -> None:
        """Raises EngineError if requests should go elsewhere for now."""

    async def check_live(self) -> None:
        """Raises EngineError if only a restart would help."""

    async def stats(self) -> dict[str, Stats]:
        """By the name of the engine."""

    async def status(self) -> dict[str, Any]:
        """By the name of the engine."""

    async def reset_prefix_cache(self) -> None: ...

    async def sleep(self) -> None: ...

    async def wake_up(self) -> None: ...

    async def is_sleeping(self) -> bool: ...


class LocalService:
    """The `HttpService` of an engine in this process."""

    def __init__(self, model_names: Sequence[str], gate: Gate, engine_name: str = "0") -> None:
        self._model_names, self._gate, self._engine_name = model_names, gate, engine_name
        self._started = int(time.time())

    async def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        frontend, names = self._gate.frontend, self._model_names
        if path == "/v1/models":
            yield to_json(openai_api.model_list(frontend, names, self._started))
        elif path in TEXT_ROUTES:
            yield await apart(len(body), lambda: to_json(TEXT_ROUTES[path](frontend, self._parse(body), names)))
        else:
            with self._gate.enter() as claim:
                call = await apart(len(body), lambda: self._prepare(path, body, request_id))
                claim(call.generations)
                if call.stream:
                    async with contextlib.aclosing(stream_outputs(frontend, call.generations)) as pieces:
                        async for nth, piece in pieces:
                            events = call.events
                            yield await asyncio.to_thread(events, nth, piece) if is_large(piece) else events(nth, piece)
                    last = call.last_events()
                else:
                    results = await collect_outputs(frontend, call.generations)
                    last = await asyncio.to_thread(lambda: to_json(call.response(results)))
            call.check_answered()
            yield last

    async def check_health(self) -> None:
        self._gate.check_ready()

    async def check_live(self) -> None:
        self._gate.check_live()

    async def stats(self) -> dict[str, Stats]:
        return {self._engine_name: self._gate.frontend.engine.stats()} if self._gate.loaded else {}

    async def status(self) -> dict[str, Any]:
        return {self._engine_name: await asyncio.to_thread(status_of, self._gate.frontend.engine)}

    async def reset_prefix_cache(self) -> None:
        await asyncio.to_thread(self._gate.frontend.engine.reset_prefix_cache)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._gate.frontend.engine.sleep)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._gate.frontend.engine.wake_up)

    async def is_sleeping(self) -> bool:
        return self._gate.frontend.engine.is_sleeping

    def _prepare(self, path: str, body: bytes, request_id: str | None) -> Call:
        value, limits = self._parse(body), self._gate.limits
        return openai_api.prepare_call(self._gate.frontend, path, value, self._model_names, request_id, limits)

    def _parse(self, body: bytes) -> Any:
        value = parse_json(body)
        check_nesting(self._gate.limits, "The body's JSON", value)
        return value
