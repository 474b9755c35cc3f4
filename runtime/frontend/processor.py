"""Checks and tokenizes prompts, and turns them into the engine's requests. Every interface goes through here."""

import atexit
import functools
import itertools
import random
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.factory import AnyEngine, replicas_of, start_engine
from vattn.runtime.engine.startup import check_settings_for_model, describe_start
from vattn.runtime.errors import ConfigError, ContextLengthError, InvalidRequestError
from vattn.runtime.executors.base import Executor
from vattn.runtime.executors.factory import start_executors
from vattn.runtime.frontend.controls import Controls
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.request_filter import build_token_filter
from vattn.runtime.frontend.sampling_defaults import log_unused_recommendations, read_sampling_defaults
from vattn.runtime.frontend.token_ids import checked_ids, plain_copy
from vattn.runtime.frontend.weight_updates import WeightUpdates
from vattn.runtime.lora.registry import AdapterRegistry
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.prompts import NO_IMAGES, Chat, ImagePrompt, ImageSource, Prompt, for_each_prompt
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.adapters import Adapter
from vattn.runtime.scheduling.images import PromptImage, tokens_for_cache_key
from vattn.runtime.scheduling.request import Choices, Request
from vattn.runtime.text.chat.prompt_end import last_shared_position
from vattn.runtime.text.chat.reply_spec import ReplySpec
from vattn.runtime.text.grammar import Grammar, GrammarCompiler
from vattn.runtime.text.request_grammar import compile_request_grammar
from vattn.runtime.text.tokenizer import Tokenizer, load_tokenizer
from vattn.runtime.token_filter import TokenFilter
from vattn.workers.stopwatch import Stopwatch

if TYPE_CHECKING:
    from vattn.runtime.images.reader import ImageReader


class _CheckedParams(NamedTuple):
    params: SamplingParams
    without_prompt_logprobs: SamplingParams  # for the choices after the first, since only the first scores the prompt
    grammar: Callable[[], Grammar | None]  # compiles the constraint of a prompt without reasoning or tools, once
    token_filter: TokenFilter | None
    adapter: Adapter | None


def _close_unreferenced(engine: AnyEngine) -> None:
    # The garbage collector may run this on one of the engine's own threads, which are daemons. Closing joins those
    # threads, so it must then happen on another one.
    if threading.current_thread().daemon:
        threading.Thread(target=engine.close, name="vattn-close", daemon=False).start()
    else:
        engine.close()


def _reserved_output_tokens(params: SamplingParams, max_tokens_is_a_cap: bool) -> int:
    """The number of tokens of the context that the prompt must leave free for the output."""
    return params.max_tokens if params.max_tokens and not max_tokens_is_a_cap else max(params.min_tokens, 1)


class Frontend:
    """Owns an engine and its tokenizer. It closes the engine at the latest when it is collected or the program ends."""

    def __init__(
        self, config: EngineConfig, start: Callable[[EngineConfig, Sequence[Executor]], AnyEngine] = start_engine
    ) -> None:
        self.config, stopwatch = config, Stopwatch()
        self.model = config.read_model()
        check_settings_for_model(config, self.model)
        if config.enable_lora and self.model.pooling:
            raise ConfigError(f"{config.model} is a pooling model, which takes no adapters. Leave out --enable-lora.")
        self.sampling_defaults = read_sampling_defaults(config, self.model)
        log_unused_recommendations(config, self.model)
        self.images: ImageReader | None = None
        if self.model.vision:
            from vattn.runtime.images import reader  # late, since it loads Pillow

            self.images = reader.ImageReader(config, self.model.vision)
        self._seeds = random.Random(config.seed)
        stopwatch.lap("config")

        @functools.cache
        def tokenizer() -> Tokenizer | None:
            stopwatch.lap("workers")
            loaded = load_tokenizer(config)
            stopwatch.lap("tokenizer")
            return loaded

        executors = start_executors(config, self.model, meanwhile=tokenizer)
        self.tokenizer = tokenizer()
        tokenizer_eos = self.tokenizer and self.tokenizer.eos_token_id
        self._eos_token_ids = self.model.eos_token_ids | ({tokenizer_eos} if isinstance(tokenizer_eos, int) else set())
        self._compiler = self.tokenizer and GrammarCompiler(self.tokenizer, self.model.vocab_size, self._eos_token_ids)
        self.engine = start(config, executors)
        stopwatch.lap("workers")
        self.start_report = describe_start(stopwatch.seconds, executors[0].info)
        self.weight_updates = WeightUpdates(self.engine, self.model, executors[0].info.weights)
        self.controls = Controls(self.engine, self.weight_updates)
        self._finalizer = weakref.finalize(self, _close_unreferenced, self.engine)
        atexit.register(self._finalizer)  # Handlers run last to first, so this one runs before Ray's.
        self.adapters: AdapterRegistry | None = None
        if config.enable_lora:
            try:
                self.adapters = AdapterRegistry(config, executors[0].info.weights, executors[0].config.dtype)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self.engine.close()
        self._finalizer.detach()
        atexit.unregister(self._finalizer)

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(f"{what} needs a tokenizer, and this engine has none. See --tokenizer.")
        return self.tokenizer

    def need_adapters(self) -> AdapterRegistry:
        if not self.adapters:
            raise InvalidRequestError("LoRA adapters need an engine with --enable-lora, or enable_lora=True.")
        return self.adapters

    def check_generates(self) -> None:
        if pooling := self.model.pooling:
            what = "/v1/rerank or /v1/score, or score()" if pooling.is_cross_encoder else "/v1/embeddings, or embed()"
            hint = "" if self.model.encoder else " To generate with it, start it with --runner generate."
            raise InvalidRequestError(f"This is a pooling model, which generates no text. Use {what}.{hint}")

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool = True) -> tuple[str, list[int]]:
        """Return the prompt's text and token ids. A chat gets only the special tokens that its template writes."""
        sources: list[ImageSource] = []
        text, tokenizer = self._text_of(prompt, sources), self.need_tokenizer("Text")
        token_ids = tokenizer.encode(self._spaced(text, sources), add_special_tokens and not isinstance(prompt, Chat))
        return tokenizer.unescape(text), self._with_images(token_ids, sources, None)[0] if sources else token_ids

    def detokenize(self, token_ids: Sequence[int]) -> str:
        tokenizer = self.need_tokenizer("Detokenizing")
        return tokenizer.decode(checked_ids("tokens", token_ids, self.model.vocab_size).tolist())

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Generation:
        return self.prepare_all([(prompt, params)])[0]

    def prepare_all(
        self,
        prompts: Sequence[tuple[Prompt, SamplingParams]],
        truncate_to: int | None = None,
        add_special_tokens: bool = True,
        request_ids: Sequence[str] = (),
        reserve_tokens: Callable[[int], None] | None = None,
        max_image_memory: int | None = None,
    ) -> list[Generation]:
        """Check and tokenize prompts, and keep their last `truncate_to` tokens (-1: all that fit).

        `reserve_tokens` is called with each prompt's length times `n`, and may raise to refuse the call.
        `request_ids` only label the outputs.
        """
        self.check_generates()
        checked: dict[int, _CheckedParams] = {}  # by id(), so that prompts that share parameters check them once
        adapter_for = functools.cache(lambda request: self.need_adapters().get(request))  # read once in a call

        def prepare(pair: tuple[Prompt, SamplingParams], label: str | None) -> Generation:
            self.engine.check_ready()
            if (key := id(pair[1])) not in checked:
                checked[key] = self._checked_params(pair[1], adapter_for)
            options = truncate_to, add_special_tokens, reserve_tokens, max_image_memory
            return self._prepare(pair[0], checked[key], label, *options)

        return for_each_prompt(prepare, [*itertools.zip_longest(prompts, request_ids)])

    def submit(self, generations: Iterable[Generation]) -> None:
        self.engine.submit([request for generation in generations for request in generation.requests])

    def _checked_params(self, given: SamplingParams, adapter_for: Callable[[LoRARequest], Adapter]) -> _CheckedParams:
        params = replace(given)  # a checked copy, which the caller cannot change
        self._check_params(params)
        without_prompt_logprobs = params if params.prompt_logprobs is None else replace(params, prompt_logprobs=None)
        grammar = functools.cache(lambda: self._grammar(params, None))
        token_filter = build_token_filter(params, self.tokenizer, self.model.vocab_size, self._eos_token_ids)
        adapter = adapter_for(params.lora_request) if params.lora_request else None
        return _CheckedParams(params, without_prompt_logprobs, grammar, token_filter, adapter)

    def _prepare(
        self,
        prompt: Prompt,
        checked: _CheckedParams,
        request_id: str | None,
        truncate_to: int | None,
        add_special_tokens: bool,
        reserve_tokens: Callable[[int], None] | None,
        max_image_memory: int | None,
    ) -> Generation:
        params = checked.params
        is_chat, limit = isinstance(prompt, Chat), self.engine.max_model_len
        if truncate_to == -1:
            # In a chat, a max_tokens that would fill the context means no more than "do not cut the reply".
            is_only_a_cap = is_chat and (params.max_tokens or 0) >= limit
            truncate_to = max(limit - _reserved_output_tokens(params, is_only_a_cap), 1)
        text, images = None, list[PromptImage]()
        token_ids, sources = (prompt.prompt, list(prompt.images)) if isinstance(prompt, ImagePrompt) else (prompt, [])
        if isinstance(token_ids, str | Chat):
            text = self._text_of(token_ids, sources)
            token_ids = self._encode_prompt(
                self._spaced(text, sources), add_special_tokens and not is_chat, truncate_to
            )
            text = self.need_tokenizer("Text").unescape(text)
        if text == "" or not len(token_ids):
            raise InvalidRequestError("The prompt is empty.")
        reply = None
        if text and isinstance(prompt, Chat):
            reply = self.need_tokenizer("Text").chat_template.reply_spec(prompt, text)
        if sources:
            token_ids, images = self._with_images(token_ids, sources, max_image_memory)
            if truncate_to and truncate_to < len(token_ids):
                raise InvalidRequestError("A prompt with images cannot be truncated. See truncate_prompt_tokens.")
        if truncate_to:
            text, token_ids = None, token_ids[-truncate_to:]
        max_tokens = self._max_tokens(len(token_ids), params, is_chat)
        if checked.adapter:
            max_tokens = self._max_tokens_beside(checked.adapter, len(token_ids), max_tokens, params, is_chat)
        tokens = checked_ids("The prompt", token_ids, self.model.vocab_size)
        if reserve_tokens:
            reserve_tokens(len(tokens) * params.n)
        grammar = self._grammar(params, reply) if reply else checked.grammar()
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        requests, choices = [], Choices(params.n)
        snapshot_position = last_shared_position(tokens, self.tokenizer.added_tokens if self.tokenizer else {})
        # A template keeps a thought in the history only while the model calls tools.
        output_is_dropped = is_chat and snapshot_position < len(tokens) - 1 and not (reply and reply.tool_format)
        prompt_key = tokens_for_cache_key(tokens.tobytes(), images) if images else b""
        for index in range(params.n):
            # The choices' seeds lie far apart, so that choice 1 of seed s is not the same as choice 0 of seed s + 1.
            choice_seed = (seed + (index << 40)) % 2**64
            choice_params = checked.without_prompt_logprobs if index else params
            request = Request(tokens, choice_params, max_tokens, choice_seed, self._eos_token_ids, checked.adapter)
            requests.append(request)
            request.grammar, request.token_filter, request.choices = grammar, checked.token_filter, choices
            request.snapshot_position, request.output_is_dropped = snapshot_position, output_is_dropped
            request.images, request.prompt_key = images, prompt_key
        empty_output = RequestOutput(request_id or uuid.uuid4().hex, text, plain_copy(token_ids, tokens))
        return Generation(empty_output, requests, self.engine, self.tokenizer, reply)

    def _text_of(self, prompt: str | Chat, images: list[ImageSource]) -> str:
        """A chat's images are added to `images`."""
        if isinstance(prompt, str):
            return prompt
        return self.need_tokenizer("Text").chat_template.render(prompt, images if self.images else None)

    def _spaced(self, text: str, images: list[ImageSource]) -> str:
        return self.images.layout.spaced(text) if images and self.images else text

    def _with_images(
        self, token_ids: Sequence[int], sources: list[ImageSource], max_memory: int | None
    ) -> tuple[list[int], list[PromptImage]]:
        if not self.images:
            raise InvalidRequestError(NO_IMAGES)

        def encode(text: str) -> list[int]:
            return self.need_tokenizer("An image").encode(text, add_special_tokens=False)

        checked = checked_ids("The prompt", token_ids, self.model.vocab_size)
        limits = self.engine.max_model_len, self.engine.limits.max_num_batched_tokens, max_memory
        return self.images.expand(checked, sources, encode, *limits)

    def _encode_prompt(self, text: str, add_special_tokens: bool, truncate_to: int | None) -> list[int]:
        """Tokenize a prompt. Of a huge one, tokenize only enough to refuse it, or to get its last tokens."""
        tokenizer, limit = self.need_tokenizer("Text"), self.engine.max_model_len
        end = tokenizer.overlong_suffix(text, limit)
        if end and not (truncate_to and truncate_to < limit):
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens, but the prompt has far more, in "
                f"{len(tokenizer.unescape(text))} characters. Shorten the prompt, or raise --max-model-len."
            )
        return tokenizer.encode(end or text, add_special_tokens)

    def _max_tokens(self, prompt_length: int, params: SamplingParams, is_chat: bool) -> int:
        """In a chat, max_tokens is a cap. Editors and agents send a large one whatever the context is."""
        limit, wanted = self.engine.max_model_len, _reserved_output_tokens(params, max_tokens_is_a_cap=is_chat)
        if prompt_length >= limit:
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens, and the prompt has {prompt_length}. It may "
                f"have at most {limit - 1}. Shorten it, or raise --max-model-len."
            )
        if prompt_length + wanted > limit:
            setting = "max_tokens" if params.max_tokens and not is_chat else "min_tokens"
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens, but the prompt has {prompt_length} and the "
                f"output may have {wanted}. Shorten the prompt, lower {setting}, or raise --max-model-len."
            )
        return self.sampling_defaults.output_limit(params, room=limit - prompt_length)

    def _max_tokens_beside(
        self, adapter: Adapter, prompt_length: int, max_tokens: int, params: SamplingParams, is_chat: bool
    ) -> int:
        """A request must fit the pool together with its adapter, or it would wait for ever."""
        limit = min(replica.context_limit_beside(adapter.size) for replica in replicas_of(self.engine))
        if (needed := prompt_length + _reserved_output_tokens(params, is_chat)) > limit:
            raise ContextLengthError(
                f"Beside its adapter, the KV cache has room for {limit} tokens, and this request may have {needed}. "
                "Shorten it, or raise --kv-cache-memory."
            )
        return min(max_tokens, limit - prompt_length)

    def _grammar(self, params: SamplingParams, reply: ReplySpec | None) -> Grammar | None:
        if reply and reply.tool_format and not params.detokenize:
            raise InvalidRequestError("Tools need detokenize=True.")
        if not (params.structured_outputs or (reply and (reply.tools.required or reply.tools.strict))):
            return None
        tokenizer = self.need_tokenizer("Structured output")
        assert self._compiler
        if params.ignore_eos or params.min_tokens:
            raise InvalidRequestError(
                "A constraint decides where the output ends. Leave out ignore_eos and min_tokens."
            )
        return compile_request_grammar(self._compiler, params.structured_outputs, reply, tokenizer.added_tokens)

    def _check_params(self, params: SamplingParams) -> None:
        checked_ids("logit_bias", list(params.logit_bias or ()), self.model.vocab_size)
        checked_ids("stop_token_ids", params.stop_token_ids or (), self.model.vocab_size)
        if params.min_tokens and len({*(params.stop_token_ids or ()), *self._eos_token_ids}) >= self.model.vocab_size:
            raise InvalidRequestError("min_tokens cannot be reached: every token is a stop token.")
        if params.stop:
            self.need_tokenizer("A stop string")
        if params.bad_words:
            self.need_tokenizer("bad_words")
        most = min(self.config.max_logprobs, self.model.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > most:
                raise InvalidRequestError(f"{name} is {getattr(params, name)}; the most is {most}. See --max-logprobs.")
