"""The HTTP routes. docs/http.md describes each."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vattn.runtime.api.common.auth import ApiKeys, authorized, bearer_for_basic
from vattn.runtime.api.common.error_reports import ErrorReport, report_of
from vattn.runtime.api.common.limits import check_body_size
from vattn.runtime.api.http import metrics
from vattn.runtime.api.http.access import AccessMiddleware, Outcome
from vattn.runtime.api.http.controls import add_control_routes
from vattn.runtime.api.http.large_bodies import LargeBodiesTakeTurns
from vattn.runtime.api.http.openapi import describe
from vattn.runtime.api.http.query import Query
from vattn.runtime.api.http.sending import PiecewiseResponse
from vattn.runtime.api.http.service import HttpService
from vattn.runtime.api.openai.models import MODELS_PATH
from vattn.runtime.api.responses.body import PATH as RESPONSES_PATH
from vattn.runtime.api.responses.conversations import Answer, Conversations
from vattn.runtime.api.routes import ROUTES, error_format
from vattn.runtime.api.updates.route import UpdateRoute
from vattn.runtime.config import HttpSettings, ServerLimits
from vattn.runtime.errors import AuthenticationError, VattnError
from vattn.runtime.version import __version__

Endpoint = Callable[[Request], Awaitable[Response]]
HEADERS_BY_STATUS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    500: {"x-should-retry": "false"},  # Or OpenAI's clients would resend a request that kills the workers.
}


def build_app(
    service: HttpService,
    model_name: str,
    api_keys: ApiKeys,
    limits: ServerLimits,
    settings: HttpSettings,
    server_name: str = "0",
    update_routes: Sequence[UpdateRoute] = (),
) -> FastAPI:
    """`model_name` is the first model's. `server_name` tells the request counts of servers at one address apart."""

    async def check_key(request: Request) -> None:
        # Anthropic's clients send x-api-key. Some send both headers, of which only one is meant for this server.
        given = request.headers.get("authorization"), f"Bearer {request.headers.get('x-api-key', '')}"
        if not any(authorized(header, api_keys) for header in given):
            raise AuthenticationError(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
            )

    async def check_key_or_password(request: Request) -> None:
        # vLLM's trainer-side client cannot set a header, but it sends the password that its URL has.
        if not authorized(bearer_for_basic(request.headers.get("authorization", "")), api_keys):
            await check_key(request)

    app = FastAPI(title="vattn", version=__version__, openapi_url=None)
    app.root_path = settings.root_path or ""
    app.add_middleware(LargeBodiesTakeTurns)
    if settings.allowed_origins:  # It answers a browser's preflight request, which never has the API key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
        )
    request_counts = Counter[Outcome]()
    app.add_middleware(AccessMiddleware, request_counts, settings)  # The last one added sees a request first.
    for kind in (VattnError, HTTPException, ClientDisconnect, Exception):  # Starlette also logs the last kind.
        app.add_exception_handler(kind, _error_response)
    guarded = APIRouter(dependencies=[Depends(check_key)])

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "POST"])  # SageMaker's health check.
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
        routes = [*app.routes, *guarded.routes, *for_updates.routes]
        return JSONResponse(describe(routes, bool(api_keys), request.scope.get("root_path", "")))

    @(app if settings.public_metrics else guarded).get("/metrics")
    async def read_metrics() -> Response:
        snapshot = metrics.Snapshot(
            model_name, await service.stats(), server_name, request_counts, await service.sharing()
        )
        return Response(snapshot.render(), media_type=metrics.CONTENT_TYPE)

    @guarded.get("/status")
    async def status() -> Response:
        engines, sharing = await service.status(), await service.sharing()
        of_several = {} if sharing is None else {"sharing": [asdict(each) for each in sharing]}
        return JSONResponse({"model": model_name, "engines": engines, **of_several})

    @guarded.get(MODELS_PATH + "/{model:path}")  # A model's name may have slashes.
    async def model_card(model: str) -> Response:
        return PiecewiseResponse(service.answer(f"{MODELS_PATH}/{model}", b"", None), error_format(MODELS_PATH))

    guarded.add_api_route(MODELS_PATH, _answer_endpoint(service.answer, MODELS_PATH, limits))
    conversations = Conversations(service.answer, limits)
    conversations.add_routes(guarded)
    for path in ROUTES:
        answer = conversations.answer if path == RESPONSES_PATH else service.answer
        guarded.add_api_route(path, _answer_endpoint(answer, path, limits), methods=["POST"])
    add_control_routes(guarded, service)
    for_updates = APIRouter(dependencies=[Depends(check_key_or_password)])
    for route in update_routes:
        for_updates.add_api_route(route.path, _update_endpoint(route, limits), methods=[route.method])
    app.include_router(for_updates)
    app.include_router(guarded)
    return app


def _answer_endpoint(answer: Answer, path: str, limits: ServerLimits) -> Endpoint:
    async def respond(request: Request) -> Response:
        body = await _read_body(request, limits)
        return PiecewiseResponse(answer(path, body, request.headers.get("x-request-id")), error_format(path))

    return respond


async def _read_body(request: Request, limits: ServerLimits) -> bytes:
    if (announced := request.headers.get("content-length", "")).isdecimal():
        check_body_size(limits, int(announced))
    body = bytearray()
    async for chunk in request.stream():
        check_body_size(limits, len(body) + len(chunk))
        body += chunk
    return bytes(body)


def _update_endpoint(route: UpdateRoute, limits: ServerLimits) -> Endpoint:
    async def respond(request: Request) -> Response:
        try:
            answer = await route.handler(await _read_body(request, limits), Query(request, "model").model)
        except Exception as error:
            if route.on_refusal:
                await route.on_refusal(str(error) or type(error).__name__)
            raise
        return PlainTextResponse(answer) if isinstance(answer, str) else JSONResponse(answer)

    return respond


async def _error_response(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}."
        report, headers = ErrorReport(error.status_code, message), error.headers
    elif isinstance(error, ClientDisconnect):
        report = ErrorReport(400, "The connection ended before the body did.")
    else:
        report = report_of(error)
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    body = error_format(getattr(request.scope.get("route"), "path", path)).body(report)
    return JSONResponse(body, report.status, HEADERS_BY_STATUS.get(report.status, headers))
