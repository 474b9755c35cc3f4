"""The gRPC server of `vattn serve`: the public service, with the standard health and reflection services."""

import asyncio
import contextlib
import functools
import operator
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from vattn.protos.v1 import inference_pb2
from vattn.runtime.api.common.auth import ApiKeys
from vattn.runtime.api.common.directory import ModelNames
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.grpc.service import InferenceService
from vattn.runtime.api.grpc.servicer import Servicer, check_key, fail
from vattn.runtime.api.grpc.status import MIN_TRANSPORT_LIMIT
from vattn.runtime.errors import AuthenticationError, ConfigError, UnavailableError

SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
SERVICE_NAME = SERVICE.full_name
LIVENESS = "liveness"  # A service name that only health checks know.
HEALTH_POLL_SECONDS = 0.2
OPTIONS = {
    "grpc.so_reuseport": 0,  # Otherwise a second server would share the port, and get half of the calls.
    "grpc.keepalive_time_ms": 60_000,  # Detects a client that has vanished, so that its requests are aborted.
    # By default, gRPC cancels calls at random once 1,000 are waiting for the loop to take them.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
}


class _Health(health.aio.HealthServicer):
    """Reports SERVING whenever a request would run. For LIVENESS it does so until the engine has failed for good."""

    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self._gate = gate
        self._published: dict[str, bool] = {}

    async def Check(self, request: Any, context: Any) -> Any:
        await self.refresh()
        return await super().Check(request, context)

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(HEALTH_POLL_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        live, ready, status = False, False, health_pb2.HealthCheckResponse
        with contextlib.suppress(UnavailableError):
            self._gate.check_live()
            live = True
            self._gate.check_ready()
            ready = not self._gate.models.is_sleeping(None)
        for name, good in ((health.OVERALL_HEALTH, ready), (SERVICE_NAME, ready), (LIVENESS, live)):
            if good != self._published.get(name):
                self._published[name] = good
                await self.set(name, status.SERVING if good else status.NOT_SERVING)


class _KeyInterceptor(grpc.aio.ServerInterceptor):
    """Requires the API key for every service but health, before a request is parsed."""

    def __init__(self, api_keys: ApiKeys) -> None:
        self._api_keys = api_keys

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        try:
            if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
                check_key(details.invocation_metadata, self._api_keys)
        except AuthenticationError as error:
            refusal = error

            async def refuse(requests: Any, context: Any) -> None:
                await fail(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)


def _handler(servicer: Servicer) -> Any:
    """Unlike the generated handler, it passes a parse error to the servicer. gRPC would report it as UNKNOWN."""

    def parse(kind: Any, data: bytes) -> Any:
        try:
            return kind.FromString(data)
        except DecodeError as error:
            return error

    handlers, serialize = {}, operator.methodcaller("SerializeToString")
    for method in SERVICE.methods:
        request = getattr(inference_pb2, method.input_type.name)
        make = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        answer = getattr(servicer, method.name)
        handlers[method.name] = make(answer, functools.partial(parse, request), serialize)
    return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)


class GrpcServer:
    def __init__(self, server: grpc.aio.Server, port: int, health: _Health) -> None:
        self.port = port
        self._server, self._health = server, health
        self._refreshing = asyncio.create_task(health.keep_refreshing())

    async def stop(self, grace: float | None) -> None:
        """Take no new calls, and cancel those that are still running after `grace` seconds."""
        self._refreshing.cancel()
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace)


async def start_grpc(
    gate: Gate,
    *,
    host: str,
    port: int,
    model_names: ModelNames,
    api_keys: ApiKeys,
    tls: tuple[bytes, bytes] | None,
) -> GrpcServer:
    """Serve on the running loop. Port 0 takes a free one. `tls` is the key and the certificate chain, as PEM."""
    transport_limit = min(max(int(gate.limits.max_body_size), MIN_TRANSPORT_LIMIT), 2**31 - 1)
    options = OPTIONS | {"grpc.max_receive_message_length": transport_limit}
    server = grpc.aio.server(interceptors=[_KeyInterceptor(api_keys)] if api_keys else [], options=[*options.items()])
    service = InferenceService(model_names, gate)
    checks = _Health(gate)
    await checks.refresh()
    server.add_generic_rpc_handlers([_handler(Servicer(service, api_keys, gate.limits))])
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        # gRPC gives no reason when it cannot bind, and succeeds if it binds any one of a name's addresses.
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"gRPC cannot listen on {address}: {error}. See --host and --grpc-port.") from None
    try:
        if tls is None:
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([tls]))
    except RuntimeError:
        hint = "Are the TLS key and certificate a pair, in PEM and with no password?" if tls else "See --grpc-port."
        raise ConfigError(f"gRPC cannot listen on {address}. {hint}") from None
    await server.start()
    return GrpcServer(server, port, checks)
