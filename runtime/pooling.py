"""What a caller asks of a pooling model: embeddings of prompts, or scores of documents against queries."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.prompts import as_list, as_prompt_list, for_each_prompt
from vattn.runtime.sampling_params import Bounds, brief

Input = str | list[int]  # The front end checks the token ids.


@dataclass
class PoolingParams:
    """None leaves a choice to the model and to --pooler-config."""

    dimensions: int | None = None  # Keep this many from the start of a Matryoshka model's embedding.
    use_activation: bool | None = None  # Normalise an embedding, or apply a cross-encoder's sigmoid.

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = Bounds(int, 1).check("dimensions", self.dimensions)
        if not isinstance(self.use_activation, bool | None):
            raise InvalidRequestError(f"use_activation must be true or false, not {brief(self.use_activation)}.")


_NO_PARAMS = PoolingParams()


@dataclass(frozen=True)
class PoolingTask:
    """One call. With `queries` it asks for a score of each input, and without them for its embedding."""

    inputs: list[Input]
    queries: list[Input] | None = None  # one for all the inputs, or one for each
    params: PoolingParams = field(default_factory=PoolingParams)
    truncate_to: int | None = None  # Cut longer prompts to this many tokens; -1 is the model's limit.
    truncation_side: str | None = None  # where tokens are cut off: left or right. None is the tokenizer's side.
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        if self.queries is not None and len(self.queries) not in (1, len(self.inputs)):
            raise InvalidRequestError(
                f"There are {len(self.queries)} queries and {len(self.inputs)} documents. Give one query for all the "
                "documents, or one for each."
            )
        if self.truncate_to is not None and not Bounds(int, -1).check("truncate_prompt_tokens", self.truncate_to):
            raise InvalidRequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit.")
        if self.truncation_side not in (None, "left", "right"):
            raise InvalidRequestError(f"truncation_side must be left or right, not {brief(self.truncation_side)}.")

    def query_index(self, input_index: int) -> int:
        assert self.queries
        return input_index if len(self.queries) > 1 else 0


def embedding_task(prompts: Any, params: PoolingParams | None, truncate_to: int | None) -> PoolingTask:
    """From the arguments of `embed`."""
    return PoolingTask(normalize_inputs(prompts), None, _checked_copy(params), truncate_to)


def scoring_task(queries: Any, documents: Any, params: PoolingParams | None, truncate_to: int | None) -> PoolingTask:
    """From the arguments of `score`."""
    return PoolingTask(normalize_inputs(documents), normalize_inputs(queries), _checked_copy(params), truncate_to)


def normalize_inputs(given: Any) -> list[Input]:
    """Accept one input or several. Each is text, token ids, or vLLM's {"prompt": ...} or {"prompt_token_ids": ...}."""
    return for_each_prompt(_normalize_input, [(each, None) for each in as_prompt_list(given)])


def _normalize_input(given: Any, _: None) -> Input:
    if isinstance(given, Mapping) and list(given) in (["prompt"], ["prompt_token_ids"]):
        (given,) = given.values()
    if not isinstance(prompt := as_list(given), str | list):
        raise InvalidRequestError(f"An input must be text or a list of token ids, not {brief(given)}.")
    return prompt


def _checked_copy(params: PoolingParams | None) -> PoolingParams:
    if not isinstance(params, PoolingParams | None):
        raise InvalidRequestError(f"pooling_params must be one PoolingParams, not {brief(params)}.")
    return replace(params) if params else _NO_PARAMS
