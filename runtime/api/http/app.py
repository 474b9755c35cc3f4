"""The HTTP routes. docs/http.md describes each."""

from collections.abc import Awaitable, Callable, Mapping

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vattn.runtime.api.common.auth import authorized
from vattn.runtime.api.common.limits import check_size
from vattn.runtime.api.http import metrics
from vattn.runtime.api.http.openapi import describe
from vattn.runtime.api.http.responses import Reply
from vattn.runtime.api.http.service import TEXT_ROUTES, HttpService
from vattn.runtime.api.openai.api import CALLS
from vattn.runtime.api.openai.errors import error_body, error_json
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import AuthenticationError, InvalidRequestError, VattnError
from vattn.runtime.sampling_params import brief
from vattn.runtime.version import __version__

Endpoint = Callable[[Request], Awaitable[Response]]
HEADERS = {  # by status
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    500: {"x-should-retry": "false"},  # OpenAI's clients would send a request that kills the workers twice more
}


def build_app(service: HttpService, model_name: str, api_key: str | None, limits: ServerLimits) -> FastAPI:
    async def check_key(request: Request) -> None:
        if not authorized(request.headers.get("authorization"), api_key):
            raise AuthenticationError("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    app = FastAPI(title="vattn", version=__version__, openapi_url=None)
    for kind in (VattnError, HTTPException, ClientDisconnect, Exception):  # the last is also logged
        app.add_exception_handler(kind, _report)
    guarded = APIRouter(dependencies=[Depends(check_key)])

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "POST"])  # what SageMaker asks for
    async def health() -> Response:
        await service.check_health()
        return Response()

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        await service.check_live()
        return Response()

    @guarded.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @guarded.get("/openapi.json")
    async def schema(request: Request) -> Response:
        routes = [*app.routes, *guarded.routes]
        return JSONResponse(describe(routes, api_key is not None, request.scope.get("root_path", "")))

    @guarded.get("/metrics")
    async def read_metrics() -> Response:
        return Response(metrics.render(model_name, await service.stats()), media_type=metrics.CONTENT_TYPE)

    @guarded.get("/status")
    async def status() -> Response:
        return JSONResponse({"model": model_name, "engines": await service.status()})

    @guarded.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return JSONResponse({"is_sleeping": await service.is_sleeping()})

    guarded.add_api_route("/v1/models", _answering(service, "/v1/models", limits))
    for path in (*CALLS, *TEXT_ROUTES):
        guarded.add_api_route(path, _answering(service, path, limits), methods=["POST"])
    for command in (service.reset_prefix_cache, service.sleep, service.wake_up):
        guarded.add_api_route(f"/{command.__name__}", _commanding(command), methods=["POST"])
    app.include_router(guarded)
    return app


def _answering(service: HttpService, path: str, limits: ServerLimits) -> Endpoint:
    async def answer(request: Request) -> Response:
        return Reply(service.answer(path, await _read_body(request, limits), request.headers.get("x-request-id")))

    return answer


async def _read_body(request: Request, limits: ServerLimits) -> bytes:
    if (announced := request.headers.get("content-length", "")).isdecimal():
        check_size(limits, int(announced))
    body = bytearray()
    async for chunk in request.stream():
        check_size(limits, len(body) + len(chunk))
        body += chunk
    return bytes(body)


def _commanding(command: Callable[[], Awaitable[None]]) -> Endpoint:
    async def run(request: Request) -> Response:
        for option in request.query_params.multi_items():
            if option != ("level", "1"):  # vLLM's name for the one kind of sleep that there is here
                raise InvalidRequestError(f"The option {brief('='.join(option))} is not supported.")
        await command()
        return Response()

    return run


async def _report(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, headers = error.status_code, error.headers
        body = error_json(status, f"{error.detail}: {request.method} {brief(request.scope['path'])}.")
    elif isinstance(error, ClientDisconnect):
        status, body = 400, error_json(400, "The connection ended before the body did.")
    else:
        status, body = error_body(error)
    return JSONResponse(body, status, HEADERS.get(status, headers))
