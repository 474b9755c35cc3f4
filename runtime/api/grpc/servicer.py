"""The gRPC methods, for grpc.aio and Ray Serve's proxy alike. They check the key and turn errors into statuses."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, NoReturn, TypeVar

from google.protobuf.message import DecodeError, Message

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.common.auth import ApiKeys, authorized
from vattn.runtime.api.common.limits import check_body_size
from vattn.runtime.api.common.turns import BYTES_PER_TURN, LARGE_MESSAGE_BYTES, TURN_SECONDS, Turns
from vattn.runtime.api.grpc.service import InferenceService
from vattn.runtime.api.grpc.status import status_of
from vattn.runtime.api.grpc.whole_response import SerializedMessage
from vattn.runtime.api.grpc.write_order import WriteQueue
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import AuthenticationError, DeadlineExceededError, InvalidRequestError

In = TypeVar("In", bound=Message)
Out = TypeVar("Out")


def check_key(metadata: Iterable[tuple[str, Any]] | None, api_keys: ApiKeys) -> None:
    if not authorized(dict(metadata or ()).get("authorization"), api_keys):
        raise AuthenticationError("The API key is missing or wrong. Send it as `authorization: Bearer KEY`.")


class Servicer:
    """A Serve deployment inherits from this. Serve finds the context's parameter by the name `grpc_context`."""

    def __init__(self, service: InferenceService, api_keys: ApiKeys, limits: ServerLimits) -> None:
        self._service, self._api_keys, self._limits = service, api_keys, limits
        self._write_queue, self._turns = WriteQueue(), Turns()
        self._failing: set[asyncio.Task[None]] = set()  # The loop keeps only weak references to tasks.
        self._resetting = asyncio.Lock()  # A reset holds a thread until the engine has done it.

    async def Generate(self, request: pb.GenerateRequest, grpc_context: Any) -> SerializedMessage:
        return await self._answer(self._service.generate, request, grpc_context)

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: Any
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        try:
            await self._admit(request, grpc_context)
            async with contextlib.aclosing(self._service.generate_stream(request)) as responses:
                async for response in responses:
                    await self._write_queue.wait()
                    # gRPC asks for the next message only when the client has room for this one.
                    stalled = loop.call_later(self._limits.send_timeout, self._drop_stalled, task, grpc_context)
                    try:
                        yield response
                    finally:
                        stalled.cancel()
        except Exception as error:
            await fail(grpc_context, error)

    async def Embed(self, request: pb.EmbedRequest, grpc_context: Any) -> SerializedMessage:
        return await self._answer(self._service.pool, request, grpc_context)

    async def Score(self, request: pb.ScoreRequest, grpc_context: Any) -> SerializedMessage:
        return await self._answer(self._service.pool, request, grpc_context)

    async def Abort(self, request: pb.AbortRequest, grpc_context: Any) -> pb.AbortResponse:
        return await self._answer(self._service.abort, request, grpc_context)

    async def Tokenize(self, request: pb.TokenizeRequest, grpc_context: Any) -> pb.TokenizeResponse:
        return await self._answer(self._service.tokenize, request, grpc_context)

    async def Detokenize(self, request: pb.DetokenizeRequest, grpc_context: Any) -> pb.DetokenizeResponse:
        return await self._answer(self._service.detokenize, request, grpc_context)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, grpc_context: Any) -> pb.ModelInfo:
        return await self._answer(self._service.get_model_info, request, grpc_context)

    async def ListModels(self, request: pb.ListModelsRequest, grpc_context: Any) -> pb.ListModelsResponse:
        return await self._answer(self._service.list_models, request, grpc_context)

    async def GetMemoryInfo(self, request: pb.GetMemoryInfoRequest, grpc_context: Any) -> pb.MemoryInfo:
        return await self._answer(self._service.get_memory_info, request, grpc_context)

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, grpc_context: Any
    ) -> pb.ResetPrefixCacheResponse:
        async with self._resetting:
            return await self._answer(self._service.reset_prefix_cache, request, grpc_context)

    async def _answer(self, method: Callable[[In], Awaitable[Out]], request: In, context: Any) -> Out:
        try:
            await self._admit(request, context)
            return await method(request)
        except Exception as error:
            await fail(context, error)

    def _drop_stalled(self, stream: "asyncio.Task[Any]", context: Any) -> None:
        """Abort the stream's requests now. The client gets the status only after the messages that it has not read."""

        async def send_status() -> None:
            with contextlib.suppress(Exception):  # `fail` always raises.
                await fail(context, DeadlineExceededError("The stream was not read in time. See --send-timeout."))

        self._failing.add(failing := asyncio.create_task(send_status()))
        failing.add_done_callback(self._failing.discard)
        stream.cancel()

    async def _admit(self, request: Message | DecodeError, context: Any) -> None:
        """Check the key and the message. A large one waits for its turn."""
        check_key(context.invocation_metadata(), self._api_keys)
        if isinstance(request, DecodeError):
            raise InvalidRequestError(f"The request is not a valid message. {request}")
        size = request.ByteSize()
        check_body_size(self._limits, size)  # gRPC's own limit may be higher, as under Serve.
        if size > LARGE_MESSAGE_BYTES:
            await self._turns.wait(TURN_SECONDS * max(1, size / BYTES_PER_TURN))
        request.DiscardUnknownFields()
        if request.ByteSize() != size:
            raise InvalidRequestError("The request has a field that this server does not know. Is the client newer?")


async def fail(context: Any, error: Exception) -> NoReturn:
    code, details = status_of(error)
    if hasattr(context, "abort"):
        await context.abort(code, details)
    # Serve's context cannot abort. It sends the code that is set when the method raises.
    context.set_code(code)
    context.set_details(details)
    raise error
