"""The blocking client of a server's gRPC service."""

import contextlib
import itertools
import threading
import time
from collections.abc import Generator, Sequence
from typing import Any, Self

import grpc
from tqdm.auto import tqdm

from vattn.client.connection import BaseClient
from vattn.client.generate_call import GenerateCall, tokenize_request
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub
from vattn.runtime.api.grpc.pooling import read_results, write_task
from vattn.runtime.api.grpc.requests import write_ids
from vattn.runtime.frontend.chat import ChatMixin
from vattn.runtime.frontend.pooling_methods import PoolingMixin
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Adapters, Params, normalize_prompt, normalize_prompts, with_adapters
from vattn.runtime.sampling_params import SamplingParams

_connecting = threading.Lock()


class Client(BaseClient, ChatMixin, PoolingMixin):
    """`LLM`'s methods, run by a server. Several threads may share one."""

    _channel: Any = None

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True, lora_request: Adapters = None
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is refused, none runs."""
        if not (pairs := normalize_prompts(prompts, with_adapters(sampling_params, lora_request))):
            return []
        generate_call = GenerateCall(pairs, streaming=False)
        bar = tqdm(total=len(pairs), unit="prompt", disable=None if use_tqdm else True)
        with bar, contextlib.closing(self._start(generate_call)) as pieces:
            for piece in pieces:
                bar.update(piece.finished)
        return generate_call.results

    def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None, *, lora_request: LoRARequest | None = None
    ) -> Generator[RequestOutput, None, None]:
        """The output of one prompt or conversation, piece by piece. Closing or dropping the stream aborts it."""
        pair = normalize_prompt(prompt, with_adapters(sampling_params, lora_request))
        return self._start(GenerateCall([pair], streaming=True))

    def tokenize(self, prompt: Any, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text or a conversation."""
        return list(self._call_unary("Tokenize", tokenize_request(prompt, add_special_tokens)).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(
            self._call_unary("Detokenize", pb.DetokenizeRequest(token_ids=write_ids("tokens", token_ids).ids)).text
        )

    def model_info(self) -> pb.ModelInfo:
        info: pb.ModelInfo = self._call_unary("GetModelInfo", pb.GetModelInfoRequest())
        return info

    def list_models(self) -> list[pb.ModelInfo]:
        return list(self._call_unary("ListModels", pb.ListModelsRequest()).models)

    def memory_info(self) -> pb.MemoryInfo:
        info: pb.MemoryInfo = self._call_unary("GetMemoryInfo", pb.GetMemoryInfoRequest())
        return info

    def reset_prefix_cache(self) -> None:
        self._call_unary("ResetPrefixCache", pb.ResetPrefixCacheRequest())

    def close(self) -> None:
        """Calls that are still running are aborted, and raise EngineError."""
        with _connecting:
            self._closed = True
        if self._channel:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(self, task: PoolingTask, use_tqdm: bool) -> list[Any]:
        """The results come all at once, so there is no progress to show."""
        return read_results(self._call_unary(*write_task(task))) if task.inputs else []

    def _send(self, method: str, request: Any, deadline: float) -> Any:
        with _connecting:
            options = self._call_options(deadline)
            if not self._channel:
                self._channel = self._connect(grpc)
                self._stub = InferenceStub(self._channel)
        try:
            return getattr(self._stub, method)(self._with_model(request), **options)
        except ValueError:  # what gRPC raises if another thread has closed the channel meanwhile
            self._check_open()
            raise

    def _call_unary(self, method: str, request: Any) -> Any:
        deadline = self._deadline()
        for retried in itertools.count():
            try:
                return self._send(method, request, deadline)
            except grpc.RpcError as failure:
                time.sleep(self._pause_or_raise(failure, request, retried, deadline))

    def _start(self, generate_call: GenerateCall) -> Generator[RequestOutput, None, None]:
        """Returns once the server has accepted the prompts."""
        pieces = self._stream_pieces(generate_call)
        next(pieces)
        return pieces

    def _stream_pieces(self, generate_call: GenerateCall) -> Generator[Any, None, None]:
        """First yields None, when the server accepts the prompts. A retry after that would run them twice."""
        deadline = self._deadline()
        for retried in itertools.count():
            rpc = None
            try:
                rpc = self._send("GenerateStream", generate_call.request, deadline)
                for response in rpc:
                    first = not generate_call.results
                    pieces = generate_call.read(response)
                    yield from [None] if first else pieces
                return generate_call.end()
            except grpc.RpcError as failure:
                if generate_call.results:
                    raise self._error(failure, generate_call.request) from None
                time.sleep(self._pause_or_raise(failure, generate_call.request, retried, deadline))
            finally:
                if rpc is not None:
                    rpc.cancel()
