"""The asyncio client of a server's gRPC service."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Self

import grpc

from vattn.client.connection import BaseClient
from vattn.client.generate_call import GenerateCall, tokenize_request
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub
from vattn.runtime.api.grpc.pooling import read_results, write_task
from vattn.runtime.api.grpc.requests import write_ids
from vattn.runtime.frontend.chat import AsyncChatMixin
from vattn.runtime.frontend.pooling_methods import AsyncPoolingMixin
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Adapters, Params, normalize_prompt, normalize_prompts, with_adapters
from vattn.runtime.sampling_params import SamplingParams


class AsyncClient(BaseClient, AsyncChatMixin, AsyncPoolingMixin):
    """`Client`'s methods as coroutines, for one loop at a time. Cancelling one aborts its requests."""

    _loop: asyncio.AbstractEventLoop | None = None  # the one that the channel belongs to

    async def generate(
        self, prompts: Any, sampling_params: Params = None, *, lora_request: Adapters = None
    ) -> list[RequestOutput]:
        if not (pairs := normalize_prompts(prompts, with_adapters(sampling_params, lora_request))):
            return []
        generate_call = GenerateCall(pairs, streaming=False)
        async for _ in self._stream_pieces(generate_call):
            pass
        return generate_call.results

    async def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None, *, lora_request: LoRARequest | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        pair = normalize_prompt(prompt, with_adapters(sampling_params, lora_request))
        generate_call = GenerateCall([pair], streaming=True)
        async with contextlib.aclosing(self._stream_pieces(generate_call)) as pieces:
            async for piece in pieces:
                yield piece

    async def tokenize(self, prompt: Any, *, add_special_tokens: bool = True) -> list[int]:
        return list((await self._call_unary("Tokenize", tokenize_request(prompt, add_special_tokens))).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(token_ids=write_ids("tokens", token_ids).ids)
        return str((await self._call_unary("Detokenize", request)).text)

    async def model_info(self) -> pb.ModelInfo:
        info: pb.ModelInfo = await self._call_unary("GetModelInfo", pb.GetModelInfoRequest())
        return info

    async def list_models(self) -> list[pb.ModelInfo]:
        return list((await self._call_unary("ListModels", pb.ListModelsRequest())).models)

    async def memory_info(self) -> pb.MemoryInfo:
        info: pb.MemoryInfo = await self._call_unary("GetMemoryInfo", pb.GetMemoryInfoRequest())
        return info

    async def reset_prefix_cache(self) -> None:
        await self._call_unary("ResetPrefixCache", pb.ResetPrefixCacheRequest())

    async def close(self) -> None:
        self._closed = True
        if self._loop is asyncio.get_running_loop():
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _pool(self, task: PoolingTask) -> list[Any]:
        return read_results(await self._call_unary(*write_task(task))) if task.inputs else []

    @contextlib.contextmanager
    def _open_call(self, method: str, request: Any, deadline: float) -> Iterator[Any]:
        options = self._call_options(deadline)
        if self._loop is not asyncio.get_running_loop():
            self._loop, self._channel = asyncio.get_running_loop(), self._connect(grpc.aio)
            self._stub = InferenceStub(self._channel)
        rpc = getattr(self._stub, method)(self._with_model(request), **options)
        try:
            yield rpc
        except asyncio.CancelledError:  # closing the channel raises it too, in tasks that no one has cancelled
            if (task := asyncio.current_task()) and not task.cancelling():
                self._check_open()
            raise
        finally:
            rpc.cancel()

    async def _call_unary(self, method: str, request: Any) -> Any:
        deadline = self._deadline()
        for retried in itertools.count():
            try:
                with self._open_call(method, request, deadline) as rpc:
                    return await rpc
            except grpc.RpcError as failure:
                await asyncio.sleep(self._pause_or_raise(failure, request, retried, deadline))

    async def _stream_pieces(self, generate_call: GenerateCall) -> AsyncGenerator[RequestOutput, None]:
        """Once the server has accepted the prompts, there is no retry, which would run them twice."""
        deadline = self._deadline()
        for retried in itertools.count():
            try:
                with self._open_call("GenerateStream", generate_call.request, deadline) as rpc:
                    while (response := await rpc.read()) is not grpc.aio.EOF:
                        for piece in generate_call.read(response):
                            yield piece
                generate_call.end()
                return
            except grpc.RpcError as failure:
                if generate_call.results:
                    raise self._error(failure, generate_call.request) from None
                await asyncio.sleep(self._pause_or_raise(failure, generate_call.request, retried, deadline))
