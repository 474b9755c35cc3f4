"""The table of the routes that change a model."""

import asyncio
from collections.abc import Callable

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.common.directory import ModelDirectory
from vattn.runtime.api.updates.adapters import AdapterRoutes
from vattn.runtime.api.updates.route import UpdateRoute
from vattn.runtime.api.updates.session import TrainerSession
from vattn.runtime.config import UpdateSettings


def update_routes(settings: UpdateSettings, directory: ModelDirectory) -> list[UpdateRoute]:
    routes = []
    if settings.allow_runtime_lora_updating:
        adapters = AdapterRoutes(directory)
        routes.append(UpdateRoute("POST", "/v1/load_lora_adapter", adapters.load))
        routes.append(UpdateRoute("POST", "/v1/unload_lora_adapter", adapters.unload))
    if config := settings.weight_transfer_config:
        routes += _weight_routes(config["backend"], settings.weight_transfer_timeout, directory)
    return routes


def _weight_routes(backend: str, timeout: float, directory: ModelDirectory) -> list[UpdateRoute]:
    session = TrainerSession(lambda: directory.resolve(None).frontend, backend, timeout)
    turn = asyncio.Lock()  # A call holds a thread while it waits for the engine or the trainer.

    def post(path: str, method: Callable[[bytes], Json]) -> UpdateRoute:
        async def handle(body: bytes, model: str | None) -> Json:
            directory.resolve(model)
            async with turn:
                return await asyncio.to_thread(method, body)

        return UpdateRoute("POST", path, handle)

    async def give_up(cause: str) -> None:
        async with turn:
            await asyncio.to_thread(session.give_up, cause)

    async def weight_info(body: bytes, model: str | None) -> Json:
        directory.resolve(model)
        return {"weight_version": session.version}

    return [
        post("/init_weight_transfer_engine", session.connect),
        post("/shutdown_weight_transfer_engine", session.disconnect),
        post("/start_weight_update", session.start),
        post("/update_weights", session.update)._replace(on_refusal=give_up),
        post("/finish_weight_update", session.finish),
        post("/update_weight_version", session.set_version),
        UpdateRoute("GET", "/weight_info", weight_info),
    ]
