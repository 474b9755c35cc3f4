"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import ClassVar

from vattn.runtime.api.calls.adapter import CallContext, ResponseWriter, Route
from vattn.runtime.api.calls.events import Event, Reasoning, Start, Text, Tokens, ToolCallArguments, ToolCallStart
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.validation import Switch
from vattn.runtime.api.openai.conversation import ConversationFields, Messages
from vattn.runtime.api.openai.errors import ERROR_FORMAT
from vattn.runtime.api.openai.fields import Count, GenerationBody, PositiveCount
from vattn.runtime.api.openai.logprobs import LogprobWriter, prompt_logprobs_json
from vattn.runtime.api.openai.response_schemas import ChatResponse
from vattn.runtime.api.openai.writer import ChoicesWriter
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.prompts import Chat, Prompt


class ChatBody(GenerationBody, ConversationFields):
    examples: ClassVar[Sequence[Json]] = [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}]

    messages: Messages
    max_completion_tokens: PositiveCount | None = None
    max_tokens: PositiveCount | None = None  # The older name.
    logprobs: Switch = False
    top_logprobs: Count = 0

    @classmethod
    def prompt_for_routing(cls, fields: Json) -> Prompt:
        return Chat(fields["messages"])

    def adapt(self, context: CallContext) -> tuple[CallRequest, ResponseWriter]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.")
        params = self.sampling_params(
            context,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        request = CallRequest(
            [(self.chat(self.messages), params)], self.stream, truncate_to=self.truncate_prompt_tokens
        )
        return request, ChatWriter(self, context)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, context: CallContext) -> None:
        super().__init__(body, context)
        tokenizer = None if body.return_tokens_as_token_ids else context.frontend.tokenizer
        self._logprobs = LogprobWriter(body.top_logprobs, tokenizer) if body.logprobs else None

    def _content(self, choice: int, events: Sequence[Event]) -> Json:
        message: Json = {"content": ""}
        tool_calls: dict[int, Json] = {}
        logprobs = None
        for event in events:
            match event:
                case Text():
                    message["content"] += event.text
                case Tokens():
                    logprobs = self._logprobs and self._logprobs.for_chat(event.ids, event.logprobs)
                case Reasoning():  # Some clients know one name, and some the other.
                    message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + event.text
                case ToolCallStart():
                    function = {"name": event.name, "arguments": ""}
                    tool_calls[event.index] = {"id": event.id, "type": "function", "function": function}
                case ToolCallArguments():
                    function = tool_calls.setdefault(event.index, {"function": {"arguments": ""}})["function"]
                    function["arguments"] += event.text
                case Start():
                    message = {"role": "assistant", **message}
                    if choice == 0 and not self._stream:
                        self._describe_prompt(event)
        if tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                {"index": index, **tool_call} if self._stream else tool_call for index, tool_call in tool_calls.items()
            ]
        return {"delta" if self._stream else "message": message, "logprobs": logprobs}

    def _describe_prompt(self, start: Start) -> None:
        if self._with_token_ids:
            self._envelope["prompt_token_ids"] = start.prompt_token_ids
        if self._with_prompt_logprobs:
            self._envelope["prompt_logprobs"] = prompt_logprobs_json(start.prompt_logprobs)


ROUTE = Route(ChatBody, ChatResponse, ERROR_FORMAT)
