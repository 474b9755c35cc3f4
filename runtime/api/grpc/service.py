"""The public gRPC service, apart from any transport: messages in, messages or vattn's errors out."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.limits import (
    check_chat,
    check_choices,
    check_label,
    check_lists,
    check_params,
    check_prompt_count,
    token_budget,
)
from vattn.runtime.api.common.thread_offload import apart
from vattn.runtime.api.grpc.requests import read_chat, read_params, read_prompt
from vattn.runtime.api.grpc.results import write_blank, write_piece
from vattn.runtime.errors import EngineError, InvalidRequestError, UnavailableError
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.streaming import collect_outputs, is_large, stream_outputs
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.prompts import Chat, Prompt, for_each_prompt
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.version import __version__

LARGE_PROMPT_TOKENS = 2**16


class InferenceService:
    """For one asyncio loop. Cancelling a call, or closing a stream, aborts its requests."""

    def __init__(self, model_names: Sequence[str], gate: Gate) -> None:
        self._model_names, self._gate = list(model_names), gate
        self._open: set[Generation] = set()

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse:
        async with self._accepting(request) as generations:
            results = await collect_outputs(self._gate.frontend, generations)

        def respond() -> pb.GenerateResponse:
            response = _accepted(generations)
            for index, result in enumerate(results):
                write_piece(response.results[index], index, result)
            return response

        return await asyncio.to_thread(respond)

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        async with self._accepting(request) as generations:
            large = sum(len(generation.prompt_token_ids) for generation in generations) > LARGE_PROMPT_TOKENS
            yield await asyncio.to_thread(_accepted, generations) if large else _accepted(generations)
            following = stream_outputs(self._gate.frontend, generations, not request.whole_outputs)
            async with contextlib.aclosing(following) as pieces:
                async for index, piece in pieces:
                    yield await asyncio.to_thread(_sent, index, piece) if is_large(piece) else _sent(index, piece)

    async def abort(self, request: pb.AbortRequest) -> pb.AbortResponse:
        ids = set(request.request_ids)
        found = [each for each in self._open if each.request_id in ids and not each.finished]
        for generation in found:
            generation.abort()
        return pb.AbortResponse(aborted=len(found))

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        def tokenize() -> pb.TokenizeResponse:
            prompt = read_chat(request.chat) if request.HasField("chat") else request.text
            if isinstance(prompt, Chat):
                check_chat(self._gate.limits, prompt)
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            text, token_ids = self._gate.frontend.tokenize(prompt, special)
            return pb.TokenizeResponse(token_ids=token_ids, text=text)

        return await apart(request.ByteSize(), tokenize)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        text = await apart(request.ByteSize(), lambda: self._gate.frontend.detokenize(request.token_ids[:]))
        return pb.DetokenizeResponse(text=text)

    async def get_model_info(self, request: pb.GetModelInfoRequest) -> pb.ModelInfo:
        tokenizer = self._gate.frontend.tokenizer
        return pb.ModelInfo(
            names=self._model_names,
            max_model_len=self._gate.frontend.engine.max_model_len,
            vocab_size=self._gate.frontend.model.vocab_size,
            has_tokenizer=tokenizer is not None,
            has_chat_template=bool(tokenizer and tokenizer.has_chat_template),
            version=__version__,
        )

    async def get_memory_info(self, request: pb.GetMemoryInfoRequest) -> pb.MemoryInfo:
        stats = self._gate.frontend.engine.stats()
        return pb.MemoryInfo(**{name: getattr(stats, name) for name in pb.MemoryInfo.DESCRIPTOR.fields_by_name})

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.ResetPrefixCacheResponse:
        await asyncio.to_thread(self._gate.frontend.engine.reset_prefix_cache)
        return pb.ResetPrefixCacheResponse()

    def _check_ready(self) -> None:
        """A request that is refused here has not run, so its caller may try again, or elsewhere."""
        try:
            self._gate.frontend.engine.check_ready()
        except EngineError as error:
            raise UnavailableError(str(error)) from None

    def _prepare(self, request: pb.GenerateRequest) -> list[Generation]:
        if not request.prompts:
            raise InvalidRequestError("The request has no prompts.")
        limits = self._gate.limits
        check_prompt_count(limits, len(request.prompts))
        shared = functools.cache(lambda: self._params(request.sampling_params))
        pairs = for_each_prompt(self._read, [(prompt, shared) for prompt in request.prompts])
        check_choices(limits, sum(params.n for _, params in pairs))
        labels = [prompt.request_id for prompt in request.prompts]
        return self._gate.frontend.prepare_all(pairs, request_ids=labels, reserve_tokens=token_budget(limits))

    def _read(self, message: pb.Prompt, shared: Callable[[], SamplingParams]) -> tuple[Prompt, SamplingParams]:
        params = self._params(message.sampling_params) if message.HasField("sampling_params") else shared()
        check_label("request_id", message.request_id)
        if isinstance(prompt := read_prompt(message), Chat):
            check_chat(self._gate.limits, prompt)
        return prompt, params

    def _params(self, message: pb.SamplingParams) -> SamplingParams:
        check_lists(self._gate.limits, functools.partial(getattr, message))
        check_params(self._gate.limits, params := read_params(message))
        return params

    @contextlib.asynccontextmanager
    async def _accepting(self, request: pb.GenerateRequest) -> AsyncIterator[list[Generation]]:
        """Within the block the prompts have their places in the queue, and `abort` finds them."""
        self._check_ready()
        with self._gate.enter() as claim:
            generations = await apart(request.ByteSize(), lambda: self._prepare(request))
            claim(generations)
            self._open.update(generations)
            try:
                yield generations
            finally:
                self._open.difference_update(generations)


def _accepted(generations: Sequence[Generation]) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    for index, generation in enumerate(generations):
        write_blank(response.results.add(), index, generation.empty_output())
    return response


def _sent(index: int, piece: RequestOutput) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    write_piece(response.results.add(), index, piece)
    return response
