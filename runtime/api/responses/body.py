"""POST /v1/responses."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, NonNegativeInt, SkipValidation, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from vattn.runtime.api.calls.adapter import CallContext, ResponseWriter, Route
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.validation import JsonObject, RequestModel, Switch, Text
from vattn.runtime.api.openai.errors import ERROR_FORMAT
from vattn.runtime.api.openai.fields import IGNORED, UNSUPPORTED, GenerationBody, PositiveCount
from vattn.runtime.api.responses.input_items import read_messages
from vattn.runtime.api.responses.output_items import new_id
from vattn.runtime.api.responses.tools import Toolbox
from vattn.runtime.api.responses.wire import response_head
from vattn.runtime.api.responses.writer import ItemsWriter
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.prompts import Chat, Prompt
from vattn.runtime.sampling_params import SamplingParams, brief

PATH = "/v1/responses"
# A response has no place for what these fields ask for. Each has its value that asks for nothing.
COMPLETION_FIELDS = {"n": 1, "prompt_logprobs": None, "return_token_ids": False}
# A chat completion's fields that have another name here.
RENAMED_FIELDS = {
    "max_completion_tokens": "max_output_tokens",
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


class TextOptions(RequestModel):
    ignored: ClassVar[frozenset[str]] = frozenset({"verbosity"})

    format: JsonObject = Field(default_factory=lambda: {"type": "text"})

    def structured_outputs(self) -> Json | None:
        match self.format:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"json_object": True}
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"json": schema}
            case {"type": "json_schema"}:
                raise InvalidRequestError('text.format needs "schema": {...} beside its type and name.')
        kind = brief(self.format.get("type"))
        raise InvalidRequestError(f"text.format.type must be text, json_object or json_schema, not {kind}.")


class ReasoningOptions(RequestModel):
    ignored: ClassVar[frozenset[str]] = frozenset({"summary", "generate_summary", "context"})

    effort: Text | None = None


class ResponsesBody(GenerationBody):
    """The lists are checked as they are converted, one entry at a time, so that other threads can run."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = UNSUPPORTED | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "logprobs": (False,),
        **dict.fromkeys(RENAMED_FIELDS, ()),
        "truncation": ("disabled", "auto"),  # Nothing is ever dropped: an input that does not fit is refused.
    }
    # max_tool_calls limits only built-in tools.
    ignored: ClassVar[frozenset[str]] = IGNORED | {"client_metadata", "max_tool_calls"}
    examples: ClassVar[Sequence[Json]] = [{"input": "Hello", "max_output_tokens": 20}]

    input: SkipValidation[str | list[dict[str, Any]] | None] = None
    instructions: Text | None = None
    max_output_tokens: PositiveCount | None = None
    tools: SkipValidation[list[dict[str, Any]]] = Field(default_factory=list)
    tool_choice: SkipValidation[Literal["auto", "none", "required"] | dict[str, Any]] = "auto"
    parallel_tool_calls: Switch = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: JsonObject | None = None
    include: SkipValidation[list[str] | None] = None
    metadata: JsonObject | None = None
    store: Switch = True
    previous_response_id: Text | None = None
    # The items of the conversation that previous_response_id names. `Conversations` adds them to the body.
    previous_items: SkipJsonSchema[SkipValidation[list[Json] | None]] = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_renamed_field(cls, fields: object) -> object:
        for theirs, ours in RENAMED_FIELDS.items():
            if isinstance(fields, dict) and fields.get(theirs) is not None:
                raise InvalidRequestError(f"{theirs} is not supported on {PATH}. Use {ours}.")
        return fields

    @field_validator("include")
    @classmethod
    def _includes_no_logprobs(cls, names: object) -> object:
        """The other names are for built-in tools and encrypted reasoning, which no response has."""
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InvalidRequestError(f"include must be a list of names, not {brief(names)}.")
        if "message.output_text.logprobs" in names:
            raise InvalidRequestError("message.output_text.logprobs is not supported. /v1/chat/completions has them.")
        return names

    @classmethod
    def prompt_for_routing(cls, fields: Json) -> Prompt:
        return Chat(read_messages(*map(fields.get, ("instructions", "previous_items", "input"))))

    def adapt(self, context: CallContext) -> tuple[CallRequest, ResponseWriter]:
        for name, harmless in COMPLETION_FIELDS.items():
            if getattr(self, name) not in (None, harmless):
                raise InvalidRequestError(f"{name} is not supported on {PATH}. Leave it out.")
        if self.previous_response_id and self.previous_items is None:
            raise InvalidRequestError("A batch job stores no responses. Leave previous_response_id out.")
        if (tokenizer := context.frontend.tokenizer) is None:
            raise InvalidRequestError(f"{PATH} needs a tokenizer, and the model has none.")
        toolbox = Toolbox(self.tools, self.tool_choice)
        previous_items = self.previous_items if self.previous_response_id else None
        chat = Chat(
            read_messages(self.instructions, previous_items, self.input, takes_images=bool(context.frontend.images)),
            chat_template_kwargs=self.chat_template_kwargs or {},
            tools=toolbox.functions,
            tool_choice=toolbox.choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
        )
        constraint = self.text.structured_outputs()
        if constraint and self.structured_outputs is not None:
            raise InvalidRequestError("Give text.format or structured_outputs, not both.")
        params = self.sampling_params(context, max_tokens=self.max_output_tokens, structured_outputs=constraint)
        head = response_head(new_id("resp"), self._echo(context, params))
        request = CallRequest([(chat, params)], self.stream, truncate_to=self.truncate_prompt_tokens)
        return request, ItemsWriter(head, self.stream, toolbox.by_function_name, tokenizer)

    def _echo(self, context: CallContext, params: SamplingParams) -> Json:
        """The fields of the response that are known before it runs."""
        as_sent = ("instructions", "max_output_tokens", "parallel_tool_calls", "previous_response_id", "tool_choice")
        return {
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model_name,
            **{name: getattr(self, name) for name in as_sent},
            "tools": self.tools,
            "metadata": self.metadata or {},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": self.text.format},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            "store": self.store and bool(context.limits and context.limits.max_stored_responses),
        }


class ResponseTokenCounts(BaseModel):
    input_tokens: NonNegativeInt
    output_tokens: NonNegativeInt
    total_tokens: NonNegativeInt


class ResponseObject(BaseModel):
    """The shape of a response, for /openapi.json."""

    id: str
    object: Literal["response"]
    created_at: NonNegativeInt
    model: str
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: ResponseTokenCounts


# `Conversations` ends a stream that fails, because the last events need the stream's response and its event count.
ROUTE = Route(ResponsesBody, ResponseObject, ERROR_FORMAT)
