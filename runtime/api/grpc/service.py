"""What the gRPC methods do. Each takes a message, and returns messages or raises one of vattn's errors.

Under Ray Serve it runs in another process than the `Servicer`.
"""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.calls.call import Call
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.common.directory import ModelDirectory, ModelNames, ServedModel
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.limits import (
    check_chat_nesting,
    check_label,
    check_list_lengths,
    check_params,
    check_prompt_count,
)
from vattn.runtime.api.grpc.pooling import PoolingMessage, count_inputs, read_task, serialize_result
from vattn.runtime.api.grpc.requests import read_chat, read_params, read_prompt
from vattn.runtime.api.grpc.results import write_piece, write_prompt_fields
from vattn.runtime.api.grpc.whole_response import SerializedMessage, WholeResponse
from vattn.runtime.errors import EngineError, InvalidRequestError, UnavailableError
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.pooling import pooling_results
from vattn.runtime.frontend.streaming import collect_outputs, count_items, run_output_work
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.prompts import Chat, Prompt, for_each_prompt
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.thread_offload import run_in_thread, run_in_thread_if_large
from vattn.runtime.version import __version__


class InferenceService:
    """For one asyncio loop. Cancelling a call, or closing a stream, aborts its requests."""

    def __init__(self, model_names: ModelNames, gate: Gate) -> None:
        self._directory, self._gate = ModelDirectory(model_names, lambda: gate.models.frontends), gate
        self._abortable: set[Generation] = set()

    async def generate(self, request: pb.GenerateRequest) -> SerializedMessage:
        """Returns a GenerateResponse."""
        async with self._admitted(request, stream=False) as call, contextlib.aclosing(call.outputs()) as pieces:
            response = WholeResponse(call.generations)
            async for index, piece in pieces:
                await run_output_work(count_items(piece), response.add, index, piece)
        return await run_in_thread_if_large("output", response.num_bytes, response.finish)

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        async with self._admitted(request, stream=True) as call:
            prompt_tokens = sum(generation.prompt_length for generation in call.generations)
            yield await run_output_work(prompt_tokens, _acceptance_message, call.generations)
            async with contextlib.aclosing(call.outputs()) as pieces:
                async for index, piece in pieces:
                    yield await run_output_work(count_items(piece), _piece_message, index, piece)

    async def pool(self, request: PoolingMessage) -> SerializedMessage:
        """Embed and Score. Returns a PoolingResponse."""
        model = self._ready_model(request.model)
        frontend, limits, size = model.frontend, self._gate.limits, request.ByteSize()
        check_prompt_count(limits, count_inputs(request))  # Before any time is spent on them.
        check_label("cache_salt", request.params.cache_salt)
        with self._gate.enter() as count_in_server:
            task = await run_in_thread_if_large("parse", size, lambda: read_task(request))
            async with self._gate.use_model(model.number, count_in_server) as count_requests:
                call = await Call.prepare(frontend, CallRequest((), pooling=task), limits, size)
                count_requests(call.generations)
                outputs = await collect_outputs(frontend, call.generations)

        def serialize() -> SerializedMessage:
            return SerializedMessage(b"".join(map(serialize_result, pooling_results(task, outputs))))

        return await run_output_work(len(outputs) * frontend.model.hidden_size, serialize)

    async def abort(self, request: pb.AbortRequest) -> pb.AbortResponse:
        ids = set(request.request_ids)
        found = [each for each in self._abortable if each.request_id in ids and not each.finished]
        for generation in found:
            generation.abort()
        return pb.AbortResponse(aborted=len(found))

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        frontend = self._directory.resolve(request.model).frontend

        def tokenize() -> pb.TokenizeResponse:
            prompt = read_chat(request.chat) if request.HasField("chat") else request.text
            if isinstance(prompt, Chat):
                check_chat_nesting(self._gate.limits, prompt)
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            text, token_ids = frontend.tokenize(prompt, special)
            return pb.TokenizeResponse(token_ids=token_ids, text=text)

        may_have_images = frontend.images and request.HasField("chat")
        return await run_in_thread("images" if may_have_images else "tokenize", request.ByteSize(), tokenize)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        frontend = self._directory.resolve(request.model).frontend
        text = await run_in_thread("tokenize", request.ByteSize(), lambda: frontend.detokenize(request.token_ids[:]))
        return pb.DetokenizeResponse(text=text)

    async def get_model_info(self, request: pb.GetModelInfoRequest) -> pb.ModelInfo:
        return _model_info(self._directory.resolve(request.model))

    async def list_models(self, request: pb.ListModelsRequest) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=map(_model_info, self._directory.all()))

    async def get_memory_info(self, request: pb.GetMemoryInfoRequest) -> pb.MemoryInfo:
        stats = self._directory.resolve(request.model).frontend.engine.stats()
        return pb.MemoryInfo(**{name: getattr(stats, name) for name in pb.MemoryInfo.DESCRIPTOR.fields_by_name})

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.ResetPrefixCacheResponse:
        await self._gate.models.reset_prefix_cache(self._directory.number_of(request.model))
        return pb.ResetPrefixCacheResponse()

    def _ready_model(self, name: str) -> ServedModel:
        """A request that is refused here has not run, so its caller may try again, or elsewhere."""
        model = self._directory.resolve(name)
        try:
            self._gate.models.check_ready(model.number)
        except UnavailableError:
            raise
        except EngineError as error:
            raise UnavailableError(str(error)) from None
        return model

    def _read_request(self, model: ServedModel, request: pb.GenerateRequest, stream: bool) -> CallRequest:
        if not request.prompts:
            raise InvalidRequestError("The request has no prompts.")
        check_prompt_count(self._gate.limits, len(request.prompts))  # Before any time is spent on them.
        shared = functools.cache(lambda: self._read_params(model, request.sampling_params))
        prompts = for_each_prompt(
            functools.partial(self._read_prompt, model), [(prompt, shared) for prompt in request.prompts]
        )
        request_ids = [prompt.request_id for prompt in request.prompts]
        return CallRequest(prompts, stream, whole_choices=request.whole_outputs, request_ids=request_ids)

    def _read_prompt(
        self, model: ServedModel, message: pb.Prompt, shared: Callable[[], SamplingParams]
    ) -> tuple[Prompt, SamplingParams]:
        has_own = message.HasField("sampling_params")
        params = self._read_params(model, message.sampling_params) if has_own else shared()
        check_label("request_id", message.request_id)
        if isinstance(prompt := read_prompt(message), Chat):
            check_chat_nesting(self._gate.limits, prompt)
        return prompt, params

    def _read_params(self, model: ServedModel, message: pb.SamplingParams) -> SamplingParams:
        check_list_lengths(self._gate.limits, functools.partial(getattr, message))
        adapter = model.adapter_for(message.lora_name if message.HasField("lora_name") else None)
        params = read_params(message, model.frontend.sampling_defaults.fields | {"lora_request": adapter})
        check_params(self._gate.limits, params)
        return params

    @contextlib.asynccontextmanager
    async def _admitted(self, request: pb.GenerateRequest, stream: bool) -> AsyncIterator[Call]:
        """Within the block the prompts have their places in the queue, and `abort` can find them."""
        model, size = self._ready_model(request.model), request.ByteSize()
        with self._gate.enter() as count_in_server:
            read = functools.partial(self._read_request, model, request, stream)
            wanted = await run_in_thread_if_large("parse", size, read)
            async with self._gate.use_model(model.number, count_in_server) as count_requests:
                call = await Call.prepare(model.frontend, wanted, self._gate.limits, size)
                count_requests(call.generations)
                self._abortable.update(call.generations)
                try:
                    yield call
                finally:
                    self._abortable.difference_update(call.generations)


def _model_info(model: ServedModel) -> pb.ModelInfo:
    tokenizer = model.frontend.tokenizer
    return pb.ModelInfo(
        names=model.names,
        max_model_len=model.frontend.engine.max_model_len,
        vocab_size=model.frontend.model.vocab_size,
        has_tokenizer=tokenizer is not None,
        has_chat_template=bool(tokenizer and tokenizer.has_chat_template),
        version=__version__,
        parent=model.parent,
    )


def _acceptance_message(generations: Sequence[Generation]) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    for index, generation in enumerate(generations):
        write_prompt_fields(response.results.add(), index, generation.empty_output())
    return response


def _piece_message(index: int, piece: RequestOutput) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    write_piece(response.results.add(), index, piece)
    return response
