"""One sequence of tokens, as the engine runs it. A prompt with n choices is n requests."""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from vattn.protos.worker_pb2 import Admission, Logprobs
from vattn.runtime.cache.keys import namespace, private_namespace
from vattn.runtime.errors import EngineError, VattnError
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.adapters import Adapter
from vattn.runtime.scheduling.images import PromptImage, write_images
from vattn.runtime.scheduling.stats import Stats
from vattn.runtime.scored_tokens import ScoredTokens
from vattn.runtime.token_filter import TokenFilter

if TYPE_CHECKING:
    from llguidance import LLMatcher

_NO_LOGPROBS = ScoredTokens()


class CompiledGrammar(Protocol):
    """What the engine needs of `text.grammar.Grammar`."""

    @property
    def initial_matcher(self) -> "LLMatcher": ...

    @property
    def mask_words(self) -> int: ...


@dataclass(eq=False)
class RequestGroup:
    """The requests of one call that have one priority. The scheduler treats each group as a call."""

    size: int = 1  # how many they are
    priority: int = 0  # the lowest goes first
    paced: bool = False  # it is scheduled by its requests' max_tokens; see `token_budget`


@dataclass
class Choices:
    """The requests of one prompt, for the statistics."""

    unfinished: int = 1
    longest_output: int = 0


class Request:
    """A request has two lengths, since the driver schedules a step before it has seen the last one's result.

    The committed length counts the tokens that the driver has seen. The scheduled length adds the most that the steps
    in flight may yield, and pages are mapped for it. The true length lies between the two, and only the worker has it.

    The engine's loop only appends to a request's output, and sets `finish_reason` last. So another thread may read
    it without a lock: first `finish_reason`, then `tokens`, then the log-probabilities.
    """

    def __init__(
        self,
        prompt: "array[int]",
        params: SamplingParams,
        max_tokens: int,
        seed: int,
        eos_token_ids: frozenset[int],
        adapter: Adapter | None = None,
    ) -> None:
        self.params, self.seed = params, seed
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + max_tokens
        self.stop_ids = params.stop_ids(eos_token_ids)
        self.adapter = adapter
        self._namespace = namespace(params.cache_salt, adapter.digest if adapter else b"")
        self.grammar: CompiledGrammar | None = None  # what its output must match
        self.token_filter: TokenFilter | None = None  # its bad words and allowed token ids
        self.images: Sequence[PromptImage] = ()  # it keeps them until it ends, since it may have to be recomputed
        self.prompt_key = b""  # if it has images, what stands for its prompt's tokens in `cache_key`
        self.snapshot_position = len(prompt) - 1  # where a retry, another choice or the next turn can go on from
        self.output_is_dropped = False  # its next turn will not repeat its output, which begins with a thought

        self.tokens = prompt[:]  # the prompt, then the committed output
        # `add_logprobs` makes these two, since most requests need neither. The prompt's begin with its second token.
        self.logprobs = self.prompt_logprobs = _NO_LOGPROBS
        self.pooled = b""  # a pooling model's vector for the prompt, as float32
        self.cached_tokens: int | None = None  # of its prompt, when it was first admitted
        self.engine_error: EngineError | None = None  # why the engine has failed
        self.request_error: VattnError | None = None  # why this request alone has failed
        self.finish_reason: str | None = None

        self.notify: Callable[[], object] = lambda: None  # the engine's loop calls it, so it must be quick
        self.streaming = False  # whether to notify at every step that yields tokens, or only at the end
        self.group = RequestGroup()
        self.choices = Choices()
        self.arrival_time = self.admission_time = self.first_token_time = self.last_token_time = time.monotonic()

        self.req_id = -1  # -1 while it has no slot
        self.scheduled_length = len(prompt)
        # Tokens whose K and V are in its slot once the steps in flight end. It is an upper bound, like the one above.
        self.num_computed_tokens = 0
        self.first_valid_step = 0  # the results of earlier steps are dropped
        self.piggybacked_steps = 0  # steps whose token budget was lowered while its prompt could have used it
        self.private = False  # whether it shares no cache with others

    @property
    def committed_length(self) -> int:
        return len(self.tokens)

    @property
    def has_tokens_in_flight(self) -> bool:
        return self.scheduled_length > len(self.tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        """Tokens that must be computed before it can sample again."""
        return self.scheduled_length - (self.num_computed_tokens if self.req_id >= 0 else 0)

    @property
    def is_prefilling(self) -> bool:
        """Whether it has more to compute than its last token: its prompt, or after a preemption its output too."""
        return self.num_uncomputed_tokens > 1

    @property
    def num_valid_tokens(self) -> int:
        """Tokens whose K and V are sure to be in its slot once the steps in flight end, whatever those yield."""
        return min(self.num_computed_tokens, len(self.tokens))

    @property
    def max_tokens_left(self) -> int:
        """How many more tokens may be scheduled for its output."""
        return self.max_length - self.scheduled_length

    @property
    def takes_drafts(self) -> bool:
        """Not if the host computes a token mask from each of its tokens."""
        return not (self.grammar or self.token_filter)

    @property
    def max_cached_tokens(self) -> int:
        """How many tokens may come from the prefix cache. Those whose logits are still needed must be computed."""
        if self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1

    def cache_key(self, length: int | None = None) -> bytes:
        """The prefix cache's key for its first `length` tokens."""
        tokens = self.tokens[:length].tobytes()
        if self.prompt_key:
            tokens = self.prompt_key[: len(tokens)] + tokens[len(self.prompt_key) :]
        return self._namespace + tokens

    def drop_steps_before(self, step: int) -> None:
        """Ignore the results of the steps in flight. It keeps its committed tokens."""
        self.first_valid_step, self.scheduled_length = step, len(self.tokens)

    def stop_sharing_cache(self) -> None:
        self.private, self._namespace = True, private_namespace()

    def write_admission(self, admission: Admission, vocab_size: int) -> None:
        admission.req_id, admission.num_computed_tokens = self.req_id, self.num_computed_tokens
        admission.token_ids, admission.prompt_length = self.tokens.tobytes(), self.prompt_length
        write_images(self.images, admission)
        params, sampling = self.params, admission.sampling
        if not params.greedy:
            sampling.temperature, sampling.seed = params.temperature, self.seed
            sampling.top_p, sampling.min_p = max(params.top_p, 1e-30), params.min_p  # float32 must not round it to 0
            sampling.top_k = params.top_k if 0 < params.top_k < vocab_size else 0
        sampling.presence_penalty, sampling.frequency_penalty = params.presence_penalty, params.frequency_penalty
        sampling.repetition_penalty = params.repetition_penalty
        sampling.logit_bias.update(params.logit_bias or {})
        if params.min_tokens:
            sampling.min_tokens = params.min_tokens
            sampling.stop_token_ids.extend(token for token in self.stop_ids if token < vocab_size)
        if params.logprobs is not None:
            sampling.logprobs = params.logprobs
            if params.top_k == 1:  # It is sampled greedily, but processed log-probabilities must show the cut.
                sampling.top_k = 1
        if params.prompt_logprobs is not None:
            sampling.prompt_logprobs = params.prompt_logprobs
            sampling.prompt_logprobs_from = len(self.prompt_logprobs) + 1

    def add_logprobs(self, message: Logprobs) -> None:
        if message.position >= self.prompt_length:
            if self.logprobs is _NO_LOGPROBS:
                self.logprobs = ScoredTokens()
            self.logprobs.extend(message)
        else:  # after a preemption, some may come twice
            if self.prompt_logprobs is _NO_LOGPROBS:
                self.prompt_logprobs = ScoredTokens()
            self.prompt_logprobs.extend(message, skip=len(self.prompt_logprobs) + 1 - message.position)

    def count_as_finished(self, stats: Stats, reason: str) -> None:
        output_length, choices = len(self.tokens) - self.prompt_length, self.choices
        stats.finished[reason] += 1
        stats.request_time.observe(time.monotonic() - self.arrival_time)
        stats.request_prompt_tokens.observe(self.prompt_length)
        stats.request_generation_tokens.observe(output_length)
        if output_length:
            stats.prefill_time.observe(self.first_token_time - self.admission_time)
            stats.decode_time.observe(decode_time := self.last_token_time - self.first_token_time)
            stats.inference_time.observe(self.last_token_time - self.admission_time)
            if output_length > 1:
                stats.time_per_output_token.observe(decode_time / (output_length - 1))
        choices.unfinished, choices.longest_output = choices.unfinished - 1, max(choices.longest_output, output_length)
        if not choices.unfinished:
            stats.longest_choice_tokens.observe(choices.longest_output)

    def add_tokens(self, token_ids: list[int]) -> str | None:
        """Commit a step's tokens, up to the first that ends the request. Returns why it ends, if it does."""
        for token in token_ids:
            self.tokens.append(token)
            if token in self.stop_ids:
                return "stop"
        return "length" if len(self.tokens) == self.max_length else None
