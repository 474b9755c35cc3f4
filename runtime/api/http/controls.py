"""The routes that reset, pause and put to sleep, with vLLM's options and responses."""

import asyncio
import weakref
from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from vattn.runtime import setting_values as parse
from vattn.runtime.api.http.query import Query
from vattn.runtime.api.http.service import HttpService
from vattn.runtime.engine.held_requests import PauseMode

MODE, LEVEL = parse.choice(*get_args(PauseMode)), parse.number(int, 0, 2)


def add_control_routes(router: APIRouter, service: HttpService) -> None:
    # A command holds a thread while it waits for the engine, as /sleep can for minutes. So each kind takes turns.
    resetting, changing_pause = asyncio.Lock(), asyncio.Lock()
    changing_sleep = weakref.WeakValueDictionary[str | None, asyncio.Lock]()  # by model

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        model = _model_in(Query(request, "model", "level"))
        async with resetting:
            await service.reset_prefix_cache(model)
        return Response()

    @router.post("/sleep")
    async def sleep(request: Request) -> Response:
        query = Query(request, "model", "level", "mode", "reset_connector")  # vattn has no KV connector to reset.
        level, mode = query.value("level", LEVEL, None), query.value("mode", MODE, "wait")
        async with changing_sleep.setdefault(query.model, asyncio.Lock()):
            await service.sleep(query.model, level, mode)
        return JSONResponse({"status": "sleeping", "level": level})

    @router.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        model, tags = _model_in(Query(request, "model", "tags", "level")), request.query_params.getlist("tags") or None
        async with changing_sleep.setdefault(model, asyncio.Lock()):
            await service.wake_up(model, tags)
            is_sleeping = tags is not None and await service.is_sleeping(model)
        return JSONResponse({"status": "sleeping" if is_sleeping else "awake", "tags": tags})

    @router.get("/is_sleeping")
    async def is_sleeping(request: Request) -> Response:
        return JSONResponse({"is_sleeping": await service.is_sleeping(request.query_params.get("model"))})

    @router.post("/pause")
    async def pause(request: Request) -> Response:
        query = Query(request, "mode", "clear_cache")
        mode, clear_cache = query.value("mode", MODE, "abort"), query.value("clear_cache", parse.switch, True)
        async with changing_pause:
            await service.pause(mode, clear_cache)
        return JSONResponse({"status": "paused"})

    @router.post("/resume")
    async def resume() -> Response:
        async with changing_pause:
            await service.resume()
        return JSONResponse({"status": "resumed"})

    @router.get("/is_paused")
    async def is_paused() -> Response:
        return JSONResponse({"is_paused": await service.is_paused()})

    @router.get("/get_world_size")
    async def get_world_size(request: Request) -> Response:
        query = Query(request, "model", "include_dp")
        include_dp = query.value("include_dp", parse.switch, True)
        return JSONResponse({"world_size": await service.world_size(query.model, include_dp)})


def _model_in(query: Query) -> str | None:
    """For a route that has no use for a level. Some clients send the level of their sleep to it too."""
    query.value("level", LEVEL, None)
    return query.model
