"""Turns a call to a pooling model into the engine's requests, and their vectors into results.

To the engine, each prompt is a request for one token. The worker sends a placeholder for that, and the vector with it.
"""

import functools
import math
import os
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vattn.runtime.engine.factory import AnyEngine
from vattn.runtime.errors import ContextLengthError, EngineError, InvalidRequestError, RequestFailedError
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.frontend.token_ids import checked_ids, plain_copy
from vattn.runtime.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    Vector,
)
from vattn.runtime.pooling import Input, PoolingTask
from vattn.runtime.prompts import for_each_prompt
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.request import Request
from vattn.runtime.text.pooling_inputs import BARE, InputTokenizer, assemble, count_special_tokens, truncate
from vattn.workers.spec.pooling.config import PoolingConfig
from vattn.workers.spec.pooling.encoders import TOKEN_TYPE_BIT

NUMBERS_PER_ITEM = 4  # Serializing this many of a vector's numbers takes about as long as one generated token.
MAX_QUICK_PROMPTS, MAX_QUICK_TOKENS = 8, 8192
_DEFAULT_PARAMS = SamplingParams(temperature=0, max_tokens=None)  # Checking them again for each call would be slow.

_request_ids = random.Random()  # uuid4 would make a system call for each prompt.
os.register_at_fork(after_in_child=_request_ids.seed)


class PooledPrompt(Generation):
    """Its only piece has the vector, in `pooled`. Reading it raises if the request has failed."""

    def __init__(
        self,
        token_ids: list[int],
        request: Request,
        engine: AnyEngine,
        width: int,
        activation: Callable[[Vector], Vector],
    ) -> None:
        request_id = f"{_request_ids.getrandbits(128):032x}"
        super().__init__(RequestOutput(request_id, None, token_ids), [request], engine, None, None)
        self.width, self._activation = width, activation

    @functools.cached_property
    def prompt_token_ids(self) -> list[int]:
        token_ids = np.frombuffer(self.requests[0].tokens[: self.prompt_length], np.uint32) % (1 << TOKEN_TYPE_BIT)
        return list(token_ids.tolist())

    def unread_groups(self, max_items: int) -> list[tuple[list[int], int]]:
        return [([0], self.width // NUMBERS_PER_ITEM)]

    def read(self, choices: Sequence[int] | None = None) -> RequestOutput | None:
        request = self.requests[0]
        if self.finished or not request.finish_reason:
            return None
        if request.engine_error:
            raise EngineError(str(request.engine_error))
        if request.finish_reason != "length":
            raise RequestFailedError(str(request.request_error or "The request was aborted."))
        self._read_positions.clear()
        piece = self.empty_output()
        piece.outputs = [CompletionOutput(0, finish_reason="stop")]
        piece.num_cached_tokens, piece.finished = request.cached_tokens or 0, True
        piece.pooled = self._activation(np.frombuffer(request.pooled, np.float32, self.width))
        request.pooled = b""  # A large call lives on long after this prompt.
        return piece


def prepare_pooling(
    frontend: Frontend, task: PoolingTask, reserve_tokens: Callable[[int], None] | None = None
) -> list[Generation]:
    """Check and tokenize the task's prompts: one for each input, and after those any queries that are embedded."""
    config, engine = _config_for(frontend, task), frontend.engine
    if (task.truncate_to or 0) > engine.max_model_len:
        raise InvalidRequestError(
            f"truncate_prompt_tokens is {task.truncate_to}, but this model takes at most {engine.max_model_len} "
            "tokens. Send -1 for as many as fit."
        )
    params = _DEFAULT_PARAMS
    if task.priority or task.cache_salt is not None:
        params = replace(params, priority=task.priority, cache_salt=task.cache_salt)
    width, activation = _width(config, task), _activation(config, task)
    tokenize = _PromptTokenizer(frontend, config, task)

    def prepare(query: int | None, text: Input) -> Generation:
        engine.check_ready()
        token_ids, tokens = tokenize(query, text)
        if reserve_tokens:
            reserve_tokens(len(tokens))
        return PooledPrompt(token_ids, Request(tokens, params, 1, 0, frozenset()), engine, width, activation)

    if config.is_cross_encoder:
        return for_each_prompt(prepare, [(task.query_index(index), each) for index, each in enumerate(task.inputs)])
    try:
        queries = for_each_prompt(prepare, [(None, each) for each in task.queries or ()])
    except InvalidRequestError as error:
        raise type(error)(f"In the queries: {error}") from None
    return for_each_prompt(prepare, [(None, each) for each in task.inputs]) + queries


def is_quick_to_prepare(task: PoolingTask) -> bool:
    """Whether `prepare_pooling` takes less time than a thread would add: it has a few token ids, and no text."""
    if len(task.inputs) > MAX_QUICK_PROMPTS:
        return False
    given = [*task.inputs, *(task.queries or ())]
    return not any(isinstance(each, str) for each in given) and sum(map(len, given)) <= MAX_QUICK_TOKENS


def embedding_result(output: RequestOutput) -> EmbeddingRequestOutput:
    assert output.pooled is not None
    embedding = EmbeddingOutput(output.pooled.tolist())
    return EmbeddingRequestOutput(output.request_id, embedding, output.prompt_token_ids, output.num_cached_tokens)


def scores_of(task: PoolingTask, vectors: Sequence[Vector]) -> list[float]:
    """Each input's score, from the vectors of the task's prompts: a cross-encoder's own, or the cosine similarity."""
    count = len(task.inputs)
    if len(vectors) == count:
        return [float(each[0]) for each in vectors]
    return [float(vectors[index] @ vectors[count + task.query_index(index)]) for index in range(count)]


def pooling_results(task: PoolingTask, outputs: Sequence[RequestOutput]) -> Iterator[Any]:
    """What `embed` or `score` returns, from the outputs of the task's prompts."""
    if task.queries is None:
        yield from map(embedding_result, outputs)
        return
    vectors = [output.pooled for output in outputs if output.pooled is not None]
    queries = outputs[len(task.inputs) :]
    for index, score in enumerate(scores_of(task, vectors)):
        pair = [queries[task.query_index(index)], outputs[index]] if queries else [outputs[index]]
        token_ids = [token for each in pair for token in each.prompt_token_ids]
        cached = sum(each.num_cached_tokens for each in pair)
        yield ScoringRequestOutput(outputs[index].request_id, ScoringOutput(score), token_ids, cached)


def _config_for(frontend: Frontend, task: PoolingTask) -> PoolingConfig:
    if not (config := frontend.model.pooling):
        raise InvalidRequestError(
            "This model generates text, and gives no embeddings or scores. To embed with it, start it with "
            "--runner pooling."
        )
    if config.is_cross_encoder and task.queries is None:
        raise InvalidRequestError(
            "This model is a cross-encoder, which gives no embeddings. Use /v1/rerank or /v1/score, or score()."
        )
    return config


def _width(config: PoolingConfig, task: PoolingTask) -> int:
    if (wanted := task.params.dimensions) is None:
        return config.dimensions
    if config.is_cross_encoder:
        raise InvalidRequestError("dimensions is for embeddings, and this model is a cross-encoder.")
    if wanted in (allowed := config.allowed_dimensions):
        return wanted
    if isinstance(allowed, range):
        raise InvalidRequestError(f"dimensions is {wanted}, but this model's embeddings have {allowed[-1]}.")
    raise InvalidRequestError(
        f"dimensions is {wanted}, but this model's config allows only {', '.join(map(str, allowed))}. If it was "
        "trained for shorter embeddings, start it with --hf-overrides '{\"is_matryoshka\": true}'."
    )


def _activation(config: PoolingConfig, task: PoolingTask) -> Callable[[Vector], Vector]:
    wanted = config.use_activation if task.params.use_activation is None else task.params.use_activation
    if config.is_cross_encoder:
        return _sigmoid if wanted and config.has_sigmoid else np.asarray
    return _normalized if wanted or task.queries is not None else np.asarray  # A cosine needs unit vectors.


def _sigmoid(logits: Vector) -> Vector:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))  # This form cannot overflow.


def _normalized(vector: Vector) -> Vector:
    wide = vector.astype(np.float64)
    return vector / np.float32(max(math.sqrt(wide.dot(wide)), 1e-12))


class _PromptTokenizer:
    """Makes the prompts of one task. Each is one input, or for a cross-encoder a query and a document."""

    def __init__(self, frontend: Frontend, config: PoolingConfig, task: PoolingTask) -> None:
        self._frontend, self._config, self._task = frontend, config, task
        self._limit = frontend.engine.max_model_len
        self._max_uncut_length = task.truncate_to if task.truncate_to and task.truncate_to > 0 else self._limit
        self._side = task.truncation_side or (frontend.tokenizer.truncation_side if frontend.tokenizer else "right")
        self._last_query: tuple[int, tuple[list[int], bool]] | None = None  # its index, and what `_encode` gave

    def __call__(self, query: int | None, given: Input) -> tuple[list[int], "array[int]"]:
        """The prompt's token ids, and the same for the engine, where they carry their token types."""
        if query is None and not isinstance(given, str) and 0 < len(given) <= self._max_uncut_length:
            tokens = checked_ids("The input", given, self._frontend.model.vocab_size)
            return plain_copy(given, tokens), tokens
        encoded, layout = [self._encode(given)], list(BARE)
        if query is not None:
            encoded, layout = [self._query(query), *encoded], list(self._tokenizer.pair)
        elif isinstance(given, str) and self._task.add_special_tokens:
            layout = list(self._tokenizer.single)
        texts = [token_ids for token_ids, _ in encoded]
        length = sum(map(len, texts)) + count_special_tokens(layout)
        if (wanted := self._task.truncate_to) and length > (most := self._limit if wanted == -1 else wanted):
            texts = truncate(texts, layout, most, self._side)
        elif length > self._limit:
            raise ContextLengthError(
                f"This model's maximum context length is {self._limit} tokens, but "
                f"{'the input has' if query is None else 'the query and the document together have'} "
                f"{length if all(is_whole for _, is_whole in encoded) else 'far more'}. Send less, or set "
                "truncate_prompt_tokens to -1 to have it cut."
            )
        token_ids, second_type = assemble(texts, layout)
        if not token_ids:
            raise InvalidRequestError("The input is empty.")
        tokens = checked_ids("The input", token_ids, self._frontend.model.vocab_size)
        if (encoder := self._frontend.model.encoder) and encoder.token_types > 1:
            for run in second_type:
                np.frombuffer(tokens, np.uint32)[run] |= 1 << TOKEN_TYPE_BIT
        return token_ids, tokens

    @functools.cached_property
    def _tokenizer(self) -> InputTokenizer:
        return InputTokenizer(self._frontend.need_tokenizer("Text, or a pair of inputs,"), self._limit)

    def _query(self, index: int) -> tuple[list[int], bool]:
        if not self._last_query or self._last_query[0] != index:
            self._last_query = index, self._encode((self._task.queries or [])[index])
        return self._last_query[1]

    def _encode(self, given: Input) -> tuple[list[int], bool]:
        if not isinstance(given, str):
            return checked_ids("The input", given, self._frontend.model.vocab_size).tolist(), True
        text = self._config.prompt + given
        return self._tokenizer.encode(text.lower() if self._config.lower_case else text, self._side)
