"""One sequence of tokens, as the engine runs it. A prompt with n choices is n of these."""

import hashlib
import secrets
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vattn.protos.worker_pb2 import Admission, Logprobs
from vattn.runtime.errors import EngineError, VattnError
from vattn.runtime.sampling_params import SamplingParams

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from vattn.runtime.text.grammar import Grammar

SALT_BYTES = 16
Scored = tuple[int, list[int], list[float]]  # a token's rank; it and the likeliest; their log-probabilities


@dataclass(eq=False)
class Call:
    """Requests that were submitted together."""

    batch: bool = False  # several, none streamed, each with a max_tokens: only their end counts, and it can be planned
    served: int = 0  # requests, in this turn
    served_tokens: int = 0  # of their prompts


class Request:
    """The engine's thread only appends to what it has produced, and sets `finish_reason` last.

    So another thread may read it without a lock: first `finish_reason`, then `tokens`, then the log-probabilities.
    """

    def __init__(
        self, prompt: "array[int]", params: SamplingParams, max_tokens: int, seed: int, eos_token_ids: frozenset[int]
    ) -> None:
        self.params, self.seed = params, seed
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + max_tokens
        self.stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else eos_token_ids)
        self._salt = hashlib.blake2b((params.cache_salt or "").encode(), digest_size=SALT_BYTES).digest()
        self.grammar: Grammar | None = None  # what its output must match

        self.tokens = prompt[:]  # then the output
        self.logprobs: list[Scored] = []
        self.prompt_logprobs: list[Scored] = []  # from the second token on
        self.cached_tokens: int | None = None  # of its prompt, when it was first admitted
        self.error: EngineError | None = None
        self.fault: VattnError | None = None  # why it alone has failed
        self.finish_reason: str | None = None

        self.notify: Callable[[], object] = lambda: None  # called on the engine's thread, so it must be quick
        self.streaming = False  # notify at every token, not only at the end
        self.call = Call()
        self.arrival_time = self.last_token_time = time.monotonic()

        self.req_id = -1  # while it has no slot
        self.computed = 0  # tokens whose K and V are in its slot, or will be when the steps in flight end
        self.pending = 0  # tokens that those steps will add
        self.matcher: LLMatcher | None = None  # how far it has got in its grammar
        self.first_step = 0  # the results of earlier steps are void
        self.private = False  # it shares no cache

    def start_privately(self, step: int) -> None:
        """From `step` on, under a salt that no other request has. Its tokens stand."""
        self.private, self._salt = True, secrets.token_bytes(SALT_BYTES)
        self.first_step, self.pending, self.matcher = step, 0, None

    def key(self, length: int | None = None) -> bytes:
        """What the prefix cache knows its first `length` tokens by."""
        return self._salt + self.tokens[:length].tobytes()

    @property
    def unread(self) -> int:
        """Tokens that must be computed before it can sample again."""
        return len(self.tokens) + self.pending - (self.computed if self.req_id >= 0 else 0)

    @property
    def tokens_left(self) -> int:
        """The most that it may yet sample."""
        return self.max_length - len(self.tokens) - self.pending

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache: not those whose logits are still wanted."""
        if self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1

    def describe(self, admission: Admission, vocab_size: int) -> None:
        admission.req_id, admission.computed = self.req_id, self.computed
        admission.token_ids, admission.prompt_length = self.tokens.tobytes(), self.prompt_length
        params, sampling = self.params, admission.sampling
        if not params.greedy:
            sampling.temperature, sampling.seed = params.temperature, self.seed
            sampling.top_p, sampling.min_p = max(params.top_p, 1e-30), params.min_p  # float32 must not make it 0
            sampling.top_k = params.top_k if 0 < params.top_k < vocab_size else 0
        sampling.presence_penalty, sampling.frequency_penalty = params.presence_penalty, params.frequency_penalty
        sampling.repetition_penalty = params.repetition_penalty
        sampling.logit_bias.update(params.logit_bias or {})
        if params.min_tokens:
            sampling.min_tokens = params.min_tokens
            sampling.stop_token_ids.extend(token for token in self.stop_ids if token < vocab_size)
        if params.logprobs is not None:
            sampling.logprobs = params.logprobs
        if params.prompt_logprobs is not None:
            sampling.prompt_logprobs, sampling.prompt_logprobs_from = (
                params.prompt_logprobs,
                len(self.prompt_logprobs) + 1,
            )

    def add_logprobs(self, message: Logprobs) -> None:
        width = len(message.values) // len(message.ranks)
        token_ids, values = message.token_ids[:], message.values[:]
        scored = [
            (rank, token_ids[at : at + width], values[at : at + width])
            for rank, at in zip(message.ranks, range(0, len(values), width), strict=True)
        ]
        if message.position >= self.prompt_length:
            self.logprobs += scored
        else:  # after a preemption, some may come twice
            self.prompt_logprobs += scored[len(self.prompt_logprobs) + 1 - message.position :]
