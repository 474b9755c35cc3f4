"""Registers the gRPC services with Serve's proxy, so that a client's cancellation always reaches the gateway.

This runs in the proxy. Serve loses a cancellation that comes just as a call starts, or while a message is being
written, and the request then runs to its end. So the handlers here delay it to a moment at which Serve passes it on.
They wrap Serve's handlers through gRPC's own interfaces, and use nothing of Ray's.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from vattn.protos.v1.inference_pb2_grpc import add_InferenceServicer_to_server

Handler = Callable[[Any, grpc.aio.ServicerContext], Coroutine[Any, Any, bytes | None]]

START_SECONDS = 0.5  # a call of this age has long been running in the gateway


def add_grpc_services(servicer: Any, server: Any) -> None:
    """Add the inference service and the health service. Name this function in Serve's `grpc_servicer_functions`."""
    for add_service in (add_InferenceServicer_to_server, add_HealthServicer_to_server):
        add_service(servicer, _WrappingServer(server))


class _WrappingServer:
    """Stands in for the server in protoc's `add_..._to_server` functions."""

    def __init__(self, server: grpc.aio.Server) -> None:
        self._server = server

    def add_generic_rpc_handlers(self, services: Sequence[grpc.GenericRpcHandler]) -> None:
        # Serve puts handlers of its own behind each method, so ours are put around them when gRPC looks a method up.
        for service in services:
            service.service = lambda details, find=service.service: _wrap(find(details))
        self._server.add_generic_rpc_handlers(services)

    def add_registered_method_handlers(self, name: str, methods: dict[str, grpc.RpcMethodHandler]) -> None:
        """Do nothing. These are the same methods again, and gRPC would call them without that lookup."""


def _wrap(method: grpc.RpcMethodHandler | None) -> grpc.RpcMethodHandler | None:
    if method is None:  # the method belongs to another service
        return None
    codecs = method.request_deserializer, method.response_serializer
    if method.response_streaming:
        handler = _delay_early_cancellation(_cancel_between_writes(method.unary_stream))
        return grpc.unary_stream_rpc_method_handler(handler, *codecs)
    return grpc.unary_unary_rpc_method_handler(_delay_early_cancellation(method.unary_unary), *codecs)


def _delay_early_cancellation(handler: Handler) -> Handler:
    """Hold a cancellation back until the call is START_SECONDS old. Ray can lose one that reaches an actor sooner."""

    async def handle(request: Any, context: grpc.aio.ServicerContext) -> bytes | None:
        loop = asyncio.get_running_loop()
        call, started = loop.create_task(handler(request, context)), loop.time() + START_SECONDS
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            loop.call_at(started, call.cancel)
            return await call  # gRPC frees the context once this returns, and using it then crashes the process

    return handle


def _cancel_between_writes(stream: Callable[[Any, grpc.aio.ServicerContext], AsyncIterator[bytes]]) -> Handler:
    """Repeat a cancellation that came during a write. Serve sees one only while `stream` waits for its next message."""

    async def handle(request: Any, context: grpc.aio.ServicerContext) -> None:
        task = asyncio.current_task()
        assert task
        async for message in stream(request, context):
            try:
                await context.write(message)
            except (asyncio.CancelledError, Exception):  # the client has gone
                task.cancel()

    return handle
