"""/v1/messages."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field, SkipValidation

from vattn.runtime.api.anthropic.conversation import chat_messages
from vattn.runtime.api.anthropic.errors import ERROR_FORMAT
from vattn.runtime.api.anthropic.fields import PromptFields
from vattn.runtime.api.anthropic.response_schemas import MessageResponse
from vattn.runtime.api.anthropic.writer import MessageWriter, StreamWriter
from vattn.runtime.api.calls.adapter import CallBody, CallContext, ResponseWriter, Route
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.validation import Switch, Text, within
from vattn.runtime.api.common.limits import check_list_lengths, check_params
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.prompts import Chat, Prompt
from vattn.runtime.sampling_params import COUNT, NUMBERS, SamplingParams, brief

SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "cache_salt"}  # SamplingParams has these under the same names.


class MessagesBody(CallBody, PromptFields):
    examples: ClassVar[Sequence[Json]] = [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}]

    max_tokens: Annotated[int, within(COUNT)]  # With 0, the prompt is only put in the prefix cache.
    stream: Switch = False
    stop_sequences: SkipValidation[list[Annotated[str, Field(min_length=1)]] | None] = None
    temperature: Annotated[float, within(NUMBERS["temperature"])] = SamplingParams.temperature
    top_p: Annotated[float, within(NUMBERS["top_p"])] = SamplingParams.top_p
    top_k: Annotated[int, within(NUMBERS["top_k"])] = SamplingParams.top_k
    cache_salt: Text | None = None  # vLLM's addition.

    @classmethod
    def prompt_for_routing(cls, fields: Json) -> Prompt:
        return Chat(chat_messages(fields.get("system"), fields["messages"]))

    def adapt(self, context: CallContext) -> tuple[CallRequest, ResponseWriter]:
        params = self._sampling_params(context)
        chat = self.chat(takes_images=bool(context.frontend.images))
        request = CallRequest([(chat, params)], self.stream, score_only=not self.max_tokens)
        return request, (StreamWriter if self.stream else MessageWriter)(context, self.max_tokens)

    def _sampling_params(self, context: CallContext) -> SamplingParams:
        given = {name: getattr(self, name) for name in SAMPLING_FIELDS & self.model_fields_set}
        given |= {"max_tokens": max(self.max_tokens, 1), "stop": self.stop_sequences}
        if not isinstance(self.stop_sequences, list | None):
            raise InvalidRequestError(f"stop_sequences must be a list, not {brief(self.stop_sequences)}.")
        if self.output_config.format and self.output_format:
            raise InvalidRequestError("Give output_config.format or output_format, not both.")
        if output_format := self.output_config.format or self.output_format:
            given["structured_outputs"] = {"json": output_format["schema"]}
        if context.limits:
            check_list_lengths(context.limits, given.get)
        params = SamplingParams(**context.frontend.sampling_defaults.fields | given, lora_request=context.lora_request)
        if context.limits:
            check_params(context.limits, params)
        return params


ROUTE = Route(MessagesBody, MessageResponse, ERROR_FORMAT)
