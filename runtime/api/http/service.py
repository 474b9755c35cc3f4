"""What the HTTP routes do, apart from any transport. Under Ray Serve it runs in another process than the routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from vattn.runtime.api.calls.adapter import CallContext, ResponseWriter
from vattn.runtime.api.calls.call import Call
from vattn.runtime.api.calls.json_parts import to_json
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.response import Response
from vattn.runtime.api.calls.validation import parse_json
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.limits import check_nesting
from vattn.runtime.api.http.status import status_of
from vattn.runtime.api.openai.models import MODELS_PATH, describe_models
from vattn.runtime.api.routes import CALL_ROUTES, QUERY_ROUTES
from vattn.runtime.engine.core import Engine
from vattn.runtime.engine.factory import replicas_of
from vattn.runtime.scheduling.stats import Stats
from vattn.runtime.thread_offload import Kind, run_in_thread, run_in_thread_if_large


class HttpService(Protocol):
    """What the routes need from one engine, or from all the replicas of a deployment."""

    def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        """The response in pieces: a JSON object if the first begins with "{", and otherwise server-sent events.

        A refusal is raised before the first piece. Closing the generator aborts the work.
        """

    async def check_health(self) -> None:
        """Raises EngineError if requests should go elsewhere for now."""

    async def check_live(self) -> None:
        """Raises EngineError if only a restart would help."""

    async def stats(self) -> dict[str, Stats]:
        """Each engine's statistics, by the engine's name."""

    async def status(self) -> dict[str, Any]:
        """What GET /status says of each engine, by the engine's name."""

    async def reset_prefix_cache(self) -> None: ...

    async def sleep(self) -> None: ...

    async def wake_up(self) -> None: ...

    async def is_sleeping(self) -> bool: ...


class LocalService:
    """The `HttpService` of an engine in this process, or of its data-parallel replicas."""

    def __init__(self, model_names: Sequence[str], gate: Gate, engine_name: str | None = None) -> None:
        self._model_names, self._gate, self._engine_name = model_names, gate, engine_name
        self._started = int(time.time())

    async def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        frontend = self._gate.frontend
        if path.startswith(MODELS_PATH):
            yield to_json(describe_models(path, frontend, self._model_names, self._started))
        elif path in QUERY_ROUTES:
            kind: Kind = "images" if frontend.images and b"image" in body else "tokenize"
            yield await run_in_thread(kind, len(body), lambda: self._answer_query(path, body))
        else:
            with self._gate.enter() as count_requests:
                call, writer = await self._prepare(path, body, request_id)
                count_requests(call.generations)
                response = Response(call, writer)
                async with contextlib.aclosing(response.run()) as pieces:
                    async for piece in pieces:
                        yield piece
            for piece in response.end():  # A client that has its whole response finds its place in the queue free.
                yield piece

    async def check_health(self) -> None:
        self._gate.check_ready()

    async def check_live(self) -> None:
        self._gate.check_live()

    async def stats(self) -> dict[str, Stats]:
        return {name: engine.stats() for name, engine in self._engines().items()} if self._gate.loaded else {}

    async def status(self) -> dict[str, Any]:
        return {name: await asyncio.to_thread(status_of, engine) for name, engine in self._engines().items()}

    async def reset_prefix_cache(self) -> None:
        await asyncio.to_thread(self._gate.frontend.engine.reset_prefix_cache)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._gate.frontend.engine.sleep)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._gate.frontend.engine.wake_up)

    async def is_sleeping(self) -> bool:
        return self._gate.frontend.engine.is_sleeping

    def _engines(self) -> dict[str, Engine]:
        """By their labels, which are numbers from 0. Under Ray Serve they begin with the Serve replica's name."""
        engines, name = replicas_of(self._gate.frontend.engine), self._engine_name
        if name and len(engines) == 1:
            return {name: engines[0]}
        return {f"{name}-{number}" if name else str(number): engine for number, engine in enumerate(engines)}

    async def _prepare(self, path: str, body: bytes, request_id: str | None) -> tuple[Call, ResponseWriter]:
        frontend, limits = self._gate.frontend, self._gate.limits

        def read() -> tuple[CallRequest, ResponseWriter]:
            context = CallContext(frontend, self._model_names[0], request_id, limits)
            return CALL_ROUTES[path].read(self._parse(body), self._model_names).adapt(context)

        request, writer = await run_in_thread_if_large("parse", len(body), read)
        return await Call.prepare(frontend, request, limits, len(body)), writer

    def _answer_query(self, path: str, body: bytes) -> str:
        return to_json(QUERY_ROUTES[path].read(self._parse(body), self._model_names).answer(self._gate.frontend))

    def _parse(self, body: bytes) -> Any:
        value = parse_json(body)
        check_nesting(self._gate.limits, "The body's JSON", value)
        return value
