"""The request fields that completions and chat completions share.

A list that can have millions of entries is marked `SkipValidation`. Pydantic would hold the GIL while it copied the
list and made an error for each bad entry. Such a list is first held to its limit, and then checked by `SamplingParams`
or the front end.
"""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SkipValidation, field_validator, model_validator
from typing_extensions import TypedDict  # Before Python 3.12, pydantic does not accept typing's.

from vattn.runtime.api.calls.adapter import CallBody, CallContext
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.validation import RequestModel, Switch, Text, must_be, within
from vattn.runtime.api.common.limits import MAX_LABEL_CHARACTERS, check_label, check_list_lengths, check_params
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import BIAS, COUNT, NUMBERS, Bounds, SamplingParams

Count = Annotated[int, within(COUNT)]
PositiveCount = Annotated[int, within(Bounds(int, 1))]
Label = Annotated[Text, Field(json_schema_extra={"maxLength": MAX_LABEL_CHARACTERS})]
NonEmptyText = Annotated[str, Field(min_length=1)]

# These label a request, or are hints for OpenAI's own service.
IGNORED = frozenset(
    {"metadata", "prediction", "safety_identifier", "service_tier", "store", "user", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
# OpenAI's and vLLM's fields that would change the result, each with its values that ask for nothing. A body that has
# a field of the same name supports it. So this also refuses a field that belongs to another route.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (False,),
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "detokenize": (True,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_request": (),
    "max_completion_tokens": (),
    "messages": (),
    "modalities": (["text"],),
    "moderation": (),
    "parallel_tool_calls": (True, False),
    "prompt": (),
    "prompt_embeds": (),
    "repetition_detection": (),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "watermarking": (False,),
    "web_search_options": (),
}
# The fields of SamplingParams that a body gives under the same name and with the same meaning.
SAMPLING_FIELDS = {each.name for each in dataclasses.fields(SamplingParams)}
SAMPLING_FIELDS -= {"max_tokens", "logprobs", "detokenize", "lora_request"}


class StreamOptions(RequestModel):
    ignored: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})

    include_usage: Switch = False
    continuous_usage_stats: Switch = False


class NamedSchema(TypedDict, total=False):
    schema: dict[str, Any] | str | None


class ResponseFormat(RequestModel):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"schema": ()}  # It belongs inside json_schema.

    type: Annotated[Literal["text", "json_object", "json_schema"], must_be("text, json_object or json_schema")]
    json_schema: SkipValidation[NamedSchema | None] = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        given: object = self.json_schema
        is_valid = isinstance(given, dict) and isinstance(given.get("schema"), dict | str)
        if not is_valid and (self.type == "json_schema" or given is not None):
            raise InvalidRequestError('response_format needs "json_schema": {"name": ..., "schema": ...}.')
        return self

    def structured_outputs(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return {"json": self.json_schema["schema"]}
        return {"json_object": True} if self.type == "json_object" else None


class StructuredOutputs(TypedDict, total=False):
    """Exactly one of these."""

    json: dict[str, Any] | str | None
    regex: str | None
    choice: Annotated[list[str], Field(min_length=1)] | None
    grammar: str | None
    json_object: bool | None


class GenerationBody(CallBody):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = UNSUPPORTED
    ignored: ClassVar[frozenset[str]] = IGNORED

    request_id: Label | None = None
    stream: Switch = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: Switch | None = None
    return_tokens_as_token_ids: Switch = False
    truncate_prompt_tokens: Annotated[int, within(Bounds(int, -1))] | None = None
    response_format: ResponseFormat | None = None

    n: Annotated[int, within(NUMBERS["n"])] = SamplingParams.n
    temperature: Annotated[float, within(NUMBERS["temperature"])] = SamplingParams.temperature
    top_p: Annotated[float, within(NUMBERS["top_p"])] = SamplingParams.top_p
    top_k: Annotated[int, within(NUMBERS["top_k"])] = SamplingParams.top_k
    min_p: Annotated[float, within(NUMBERS["min_p"])] = SamplingParams.min_p
    presence_penalty: Annotated[float, within(NUMBERS["presence_penalty"])] = SamplingParams.presence_penalty
    frequency_penalty: Annotated[float, within(NUMBERS["frequency_penalty"])] = SamplingParams.frequency_penalty
    repetition_penalty: Annotated[float, within(NUMBERS["repetition_penalty"])] = SamplingParams.repetition_penalty
    logit_bias: SkipValidation[dict[int, Annotated[float, within(BIAS)]] | None] = None
    seed: Annotated[int, within(NUMBERS["seed"])] | None = None
    min_tokens: Count = SamplingParams.min_tokens
    ignore_eos: Switch = SamplingParams.ignore_eos
    stop: SkipValidation[NonEmptyText | list[NonEmptyText] | None] = None
    stop_token_ids: SkipValidation[list[Count] | None] = None
    include_stop_str_in_output: Switch = SamplingParams.include_stop_str_in_output
    skip_special_tokens: Switch = SamplingParams.skip_special_tokens
    prompt_logprobs: Count | None = None
    cache_salt: Label | None = None
    structured_outputs: SkipValidation[StructuredOutputs | None] = None
    priority: Annotated[int, within(NUMBERS["priority"])] = SamplingParams.priority
    bad_words: SkipValidation[list[NonEmptyText] | None] = None
    allowed_token_ids: SkipValidation[Annotated[list[Count], Field(min_length=1)] | None] = None

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_some_tokens(cls, count: int | None) -> int | None:
        if count == 0:
            raise InvalidRequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit.")
        return count

    def sampling_params(self, context: CallContext, **route_fields: Any) -> SamplingParams:
        """`route_fields` are those that each route spells in its own way."""
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs cannot be streamed. Leave out stream, or use echo and logprobs.")
        given = {name: getattr(self, name) for name in SAMPLING_FIELDS & self.model_fields_set}
        if self.response_format and (constraint := self.response_format.structured_outputs()):
            if "structured_outputs" in given:
                raise InvalidRequestError("Give response_format or structured_outputs, not both.")
            given["structured_outputs"] = constraint
        if context.limits:
            check_list_lengths(context.limits, given.get)
        params = SamplingParams(
            **context.frontend.sampling_defaults.fields | route_fields | given, lora_request=context.lora_request
        )
        if context.limits:
            check_params(context.limits, params)
        return params

    def response_id(self, prefix: str, context: CallContext) -> str:
        check_label("request_id", request_id := self.request_id or context.request_id)
        return f"{prefix}-{request_id or uuid.uuid4().hex}"

    def returns_token_ids(self, context: CallContext) -> bool:
        """With no tokenizer there is no text, so the ids are returned by default."""
        return context.frontend.tokenizer is None if self.return_token_ids is None else self.return_token_ids
