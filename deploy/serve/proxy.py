"""Registers the gRPC services with Serve's proxy, with handlers of our own around Serve's. This runs in the proxy.

Serve loses a cancellation that comes just as a call starts, or while a message is being written, and the request then
runs to its end. So the handlers here delay it to a moment at which Serve passes it on.

Ray also passes calls on in the order of arrival, at a cost of milliseconds for each. So a connection's large calls take
turns before they reach Ray, and other calls go past them.

The handlers are wrapped through gRPC's own interfaces, and use nothing of Ray's.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from vattn.protos.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from vattn.runtime.api.common.turns import LARGE_MESSAGE_BYTES, Turns

Handler = Callable[[Any, grpc.aio.ServicerContext], Coroutine[Any, Any, bytes | None]]

START_SECONDS = 0.5  # a call of this age has long been running in the gateway
# A large call's turn lasts about as long as Ray works on it, in the proxy, the gateway and a replica together.
RAY_SECONDS_PER_CALL, RAY_BYTES_PER_SECOND = 0.01, 20e6

_turns_by_connection = weakref.WeakValueDictionary[str, Turns]()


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
        return grpc.unary_stream_rpc_method_handler(_in_turn_if_large(handler), *codecs)
    handler = _delay_early_cancellation(method.unary_unary)
    return grpc.unary_unary_rpc_method_handler(_in_turn_if_large(handler), *codecs)


def _in_turn_if_large(handler: Handler) -> Handler:
    """A call that is cancelled while it waits for its turn never reaches Ray."""

    async def handle(request: Any, context: grpc.aio.ServicerContext) -> bytes | None:
        if (size := request.ByteSize()) > LARGE_MESSAGE_BYTES:
            turns = _turns_by_connection.setdefault(context.peer(), Turns())
            await turns.wait(RAY_SECONDS_PER_CALL + size / RAY_BYTES_PER_SECOND)
        return await handler(request, context)

    return handle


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
