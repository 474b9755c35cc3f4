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
from vattn.runtime.api.common.directory import ModelDirectory, ModelNames, ServedModel
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.limits import check_nesting
from vattn.runtime.api.http.status import status_of
from vattn.runtime.api.openai.models import MODELS_PATH, describe_models
from vattn.runtime.api.routes import CALL_ROUTES, QUERY_ROUTES
from vattn.runtime.engine.core import Engine
from vattn.runtime.engine.factory import replicas_of
from vattn.runtime.engine.held_requests import PauseMode
from vattn.runtime.multimodel.reports import SharingReport
from vattn.runtime.scheduling.stats import Stats
from vattn.runtime.thread_offload import Kind, run_in_thread, run_in_thread_if_large


class HttpService(Protocol):
    """What the routes need from one server's models, or from all the replicas of a deployment."""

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

    async def sharing(self) -> list[SharingReport] | None:
        """Which model holds what, with one report for each Serve replica. None if there is only one model."""

    # These four are about every model, unless they name one.

    async def reset_prefix_cache(self, model: str | None) -> None: ...

    async def sleep(self, model: str | None, level: int | None, mode: PauseMode) -> None: ...

    async def wake_up(self, model: str | None, tags: Sequence[str] | None) -> None: ...

    async def is_sleeping(self, model: str | None) -> bool: ...

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None: ...

    async def resume(self) -> None: ...

    async def is_paused(self) -> bool: ...

    async def world_size(self, model: str | None, include_dp: bool) -> int:
        """The number of the model's workers, or without `include_dp`, that of one data-parallel replica's."""


class LocalService:
    """The `HttpService` of the models in this process."""

    def __init__(self, model_names: ModelNames, gate: Gate, engine_name: str | None = None) -> None:
        self._directory = ModelDirectory(model_names, lambda: gate.models.frontends)
        self._gate, self._engine_name = gate, engine_name
        self._started = int(time.time())

    async def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        frontends = self._gate.models.frontends
        if path.startswith(MODELS_PATH):
            yield to_json(describe_models(path, self._directory, self._started))
        elif path in QUERY_ROUTES:
            kind: Kind = "images" if any(each.images for each in frontends) and b"image" in body else "tokenize"
            yield await run_in_thread(kind, len(body), lambda: self._answer_query(path, body))
        else:
            with self._gate.enter() as count_in_server:
                model, request, writer = await self._read_call(path, body, request_id)
                async with self._gate.use_model(model.number, count_in_server) as count_requests:
                    call = await Call.prepare(model.frontend, request, self._gate.limits, len(body))
                    del request  # Its prompts take far more memory than the call's compact copy of them.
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

    async def sharing(self) -> list[SharingReport] | None:
        if not self._gate.loaded or not (report := self._gate.loaded.report()):
            return None
        labels = {engine: label for label, engine in self._engines().items()}
        for model, frontend in zip(report.models, self._gate.loaded.frontends, strict=True):
            model.engines = [labels[engine] for engine in replicas_of(frontend.engine)]
        return [report]

    async def reset_prefix_cache(self, model: str | None) -> None:
        await self._gate.models.reset_prefix_cache(self._directory.number_of(model))

    async def sleep(self, model: str | None, level: int | None, mode: PauseMode) -> None:
        await self._gate.models.sleep(self._directory.number_of(model), level, mode)

    async def wake_up(self, model: str | None, tags: Sequence[str] | None) -> None:
        await self._gate.models.wake_up(self._directory.number_of(model), tags)

    async def is_sleeping(self, model: str | None) -> bool:
        return self._gate.models.is_sleeping(self._directory.number_of(model))

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        await self._gate.models.pause(mode, clear_cache)

    async def resume(self) -> None:
        self._gate.frontend.controls.resume()

    async def is_paused(self) -> bool:
        return self._gate.frontend.controls.is_paused

    async def world_size(self, model: str | None, include_dp: bool) -> int:
        config = self._directory.resolve(model).frontend.config
        return config.num_workers if include_dp else config.workers_per_engine

    def _engines(self) -> dict[str, Engine]:
        """By their labels, which are numbers from 0. Under Ray Serve they begin with the Serve replica's name."""
        engines = [engine for each in self._gate.models.frontends for engine in replicas_of(each.engine)]
        if (name := self._engine_name) and len(engines) == 1:
            return {name: engines[0]}
        return {f"{name}-{number}" if name else str(number): engine for number, engine in enumerate(engines)}

    async def _read_call(
        self, path: str, body: bytes, request_id: str | None
    ) -> tuple[ServedModel, CallRequest, ResponseWriter]:
        def read() -> tuple[ServedModel, CallRequest, ResponseWriter]:
            model, checked = CALL_ROUTES[path].read(self._parse(body), self._directory)
            context = CallContext(model.frontend, model.name, request_id, self._gate.limits, model.adapter)
            return model, *checked.adapt(context)

        return await run_in_thread_if_large("parse", len(body), read)

    def _answer_query(self, path: str, body: bytes) -> str:
        model, checked = QUERY_ROUTES[path].read(self._parse(body), self._directory)
        return to_json(checked.answer(model.frontend))

    def _parse(self, body: bytes) -> Any:
        value = parse_json(body)
        check_nesting(self._gate.limits, "The body's JSON", value)
        return value
