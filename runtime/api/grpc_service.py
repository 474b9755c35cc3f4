"""The public gRPC service, apart from any transport: messages in, messages or vattn's errors out."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.grpc_requests import naming_prompt, read_chat, read_prompt
from vattn.runtime.api.grpc_results import write_blank, write_piece
from vattn.runtime.errors import EngineError, InvalidRequestError, UnavailableError
from vattn.runtime.following import complete, follow
from vattn.runtime.frontend import Frontend
from vattn.runtime.generation import Generation
from vattn.runtime.version import __version__


class InferenceService:
    """For one asyncio loop. Cancelling a call, or closing a stream, aborts its requests."""

    def __init__(self, frontend: Frontend, model_names: Sequence[str]) -> None:
        self._frontend, self._model_names = frontend, list(model_names)
        self._open: set[Generation] = set()
        self._unsent: dict[Generation, bool] = {}  # accepted, but not yet with the engine; whether it is to be aborted

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse:
        generations = await asyncio.to_thread(self._prepare, request)
        with self._abortable(generations):
            results = await complete(self._frontend, generations)

        def respond() -> pb.GenerateResponse:
            response = _accepted(generations)
            for index, result in enumerate(results):
                write_piece(response.results[index], index, result)
            return response

        return await asyncio.to_thread(respond)

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        generations = await asyncio.to_thread(self._prepare, request)
        with self._abortable(generations):
            self._unsent.update(dict.fromkeys(generations, False))
            yield _accepted(generations)
            for generation in generations:
                if self._unsent.pop(generation):  # `follow` submits before it first waits
                    asyncio.get_running_loop().call_soon(generation.abort)
            async with contextlib.aclosing(follow(self._frontend, generations, not request.whole_outputs)) as pieces:
                async for index, piece in pieces:
                    response = pb.GenerateResponse()
                    write_piece(response.results.add(), index, piece)
                    yield response

    async def abort(self, request: pb.AbortRequest) -> pb.AbortResponse:
        ids = set(request.request_ids)
        found = [each for each in self._open if each.request_id in ids and not each.finished]
        for generation in found:
            if generation in self._unsent:
                self._unsent[generation] = True
            else:
                generation.abort()
        return pb.AbortResponse(aborted=len(found))

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        def tokenize() -> pb.TokenizeResponse:
            prompt = read_chat(request.chat) if request.HasField("chat") else request.text
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            text, token_ids = self._frontend.tokenize(prompt, special)
            return pb.TokenizeResponse(token_ids=token_ids, text=text)

        return await asyncio.to_thread(tokenize)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        return pb.DetokenizeResponse(text=await asyncio.to_thread(self._frontend.detokenize, request.token_ids[:]))

    async def get_model_info(self, request: pb.GetModelInfoRequest) -> pb.ModelInfo:
        tokenizer = self._frontend.tokenizer
        return pb.ModelInfo(
            names=self._model_names,
            max_model_len=self._frontend.engine.max_model_len,
            vocab_size=self._frontend.model.vocab_size,
            has_tokenizer=tokenizer is not None,
            has_chat_template=bool(tokenizer and tokenizer.has_chat_template),
            version=__version__,
        )

    async def get_memory_info(self, request: pb.GetMemoryInfoRequest) -> pb.MemoryInfo:
        stats = self._frontend.engine.stats()
        return pb.MemoryInfo(**{name: getattr(stats, name) for name in pb.MemoryInfo.DESCRIPTOR.fields_by_name})

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.ResetPrefixCacheResponse:
        await asyncio.to_thread(self._frontend.engine.reset_prefix_cache)
        return pb.ResetPrefixCacheResponse()

    def check_ready(self) -> None:
        """A request that is refused here has not run, so its caller may try again, or elsewhere."""
        try:
            self._frontend.engine.check_ready()
        except EngineError as error:
            raise UnavailableError(str(error)) from None

    def _prepare(self, request: pb.GenerateRequest) -> list[Generation]:
        self.check_ready()
        if not request.prompts:
            raise InvalidRequestError("The request has no prompts.")
        generations = []
        for index, prompt in enumerate(request.prompts):
            with naming_prompt(index, len(request.prompts)):
                generation = self._frontend.prepare(*read_prompt(prompt, request.sampling_params), prompt.request_id)
            generations.append(generation)
        return generations

    @contextlib.contextmanager
    def _abortable(self, generations: Sequence[Generation]) -> Iterator[None]:
        self._open.update(generations)
        try:
            yield
        finally:
            for generation in generations:
                self._open.remove(generation)
                self._unsent.pop(generation, None)


def _accepted(generations: Sequence[Generation]) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    for index, generation in enumerate(generations):
        write_blank(response.results.add(), index, generation.blank())
    return response
