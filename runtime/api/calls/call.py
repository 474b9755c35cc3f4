"""Checks a call against the server's limits and runs it. HTTP, gRPC and the batch job all do so here."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace

from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.response_size import ResponseSize
from vattn.runtime.api.common.limits import check_choices, check_prompt_count, prompt_token_counter
from vattn.runtime.config import ServerLimits
from vattn.runtime.frontend.pooling import prepare_pooling
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.frontend.streaming import stream_outputs
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.prompts import may_have_images
from vattn.runtime.thread_offload import SIZE_CLASS_BYTES, Kind, run_in_thread

CHOICE_BYTES = 64  # Preparing a choice takes about as long as tokenizing this much text.


class Call:
    """A call that has passed every check. Nothing runs until `outputs` is iterated."""

    def __init__(self, frontend: Frontend, request: CallRequest, limits: ServerLimits | None = None) -> None:
        """Tokenize the prompts and compile their grammars, which can take seconds."""
        if limits:
            check_prompt_count(limits, request.num_prompts)
            check_choices(limits, request.num_choices)
        reserve_tokens = prompt_token_counter(limits) if limits else None
        if request.pooling:
            self.generations = prepare_pooling(frontend, request.pooling, reserve_tokens)
        else:
            self.generations = frontend.prepare_all(
                request.prompts,
                truncate_to=request.truncate_to,
                add_special_tokens=request.add_special_tokens,
                request_ids=request.request_ids,
                reserve_tokens=reserve_tokens,
                max_image_memory=int(limits.max_image_memory) if limits else None,
            )
        for generation in self.generations:
            generation.compact()
        self.stream, self.score_only = request.stream, request.score_only
        self._frontend, self._token_by_token = frontend, request.stream and not request.whole_choices
        self._size = ResponseSize(limits, self.generations, request.prompt_in_each_choice) if limits else None

    @classmethod
    async def prepare(cls, frontend: Frontend, request: CallRequest, limits: ServerLimits, body_bytes: int) -> "Call":
        """Like the constructor, on a thread."""
        size = body_bytes + CHOICE_BYTES * request.num_choices
        kind: Kind = "grammar" if request.may_need_grammar else "tokenize"
        # A huge call is not searched for images, since that would hold up the event loop.
        if frontend.images and (
            size > SIZE_CLASS_BYTES[-1] or any(may_have_images(each) for each, _ in request.prompts)
        ):
            kind = "images"
        return await run_in_thread(kind, size, lambda: cls(frontend, request, limits))

    def outputs(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Run the call, and yield pieces of output, each with its prompt's index. Closing this aborts the call.

        Unless the call is streamed, each choice comes whole, in the piece in which it finishes.
        """
        pieces = stream_outputs(self._frontend, self.generations, self._token_by_token)
        return pieces if self.stream else self._whole_choices(pieces)

    async def _whole_choices(
        self, pieces: AsyncGenerator[tuple[int, RequestOutput], None]
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        unfinished: dict[int, RequestOutput] = {}  # By the prompt's index.
        async with contextlib.aclosing(pieces):
            async for index, piece in pieces:
                generation = self.generations[index]
                if self._size:  # A stream is not counted, because what has been sent takes no memory.
                    self._size.add(piece, generation.params.logprobs)
                held = unfinished.setdefault(index, generation.empty_output())
                held.add(piece)
                if finished := [output for output in held.outputs if output.finish_reason]:
                    piece = replace(held, outputs=finished)
                    held.outputs = [output for output in held.outputs if not output.finish_reason]
                    held.prompt_scores = None  # Only a prompt's first piece has them.
                    yield index, piece
                if held.finished:
                    del unfinished[index]
