"""Holds a response to --max-response-size. The size is an estimate from counts, so no text is written to find it."""

from collections.abc import Sequence

from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.pooling import PooledPrompt
from vattn.runtime.outputs import RequestOutput

TOKEN_BYTES, LOGPROB_BYTES = 8, 32  # About what each takes in a completion's JSON.
DIMENSION_BYTES = 20  # And one number of an embedding.


class ResponseSize:
    """Making one refuses a call whose response is certain to be too large.

    `max_tokens` is not certain: clients set it far above what they expect. So output is counted as it comes, by `add`.
    """

    def __init__(self, limits: ServerLimits, generations: Sequence[Generation], prompt_in_each_choice: bool) -> None:
        self._limit, self._bytes, certain_output = int(limits.max_response_size), 0, 0
        for generation in generations:
            params, first = generation.params, generation.requests[0]
            if prompt_in_each_choice or params.prompt_logprobs is not None:
                copies = params.n if prompt_in_each_choice else 1
                self._bytes += copies * first.prompt_length * _bytes_per_token(params.prompt_logprobs)
            if isinstance(generation, PooledPrompt):
                self._bytes += generation.width * DIMENSION_BYTES
            cannot_stop = params.ignore_eos and not params.stop and not params.stop_token_ids
            tokens = first.max_length - first.prompt_length if cannot_stop else params.min_tokens
            certain_output += params.n * tokens * _bytes_per_token(params.logprobs)
        self._check(self._bytes + certain_output)

    def add(self, piece: RequestOutput, logprobs: int | None) -> None:
        self._bytes += sum(len(output.token_ids) for output in piece.outputs) * _bytes_per_token(logprobs)
        self._check(self._bytes)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise InvalidRequestError(
                f"The response would have about {size} bytes or more; the most is {self._limit}. Send fewer prompts "
                "in a call, or ask for fewer choices, tokens or logprobs. See --max-response-size."
            )


def _bytes_per_token(top_logprobs: int | None) -> int:
    return TOKEN_BYTES if top_logprobs is None else TOKEN_BYTES + (top_logprobs + 1) * LOGPROB_BYTES
