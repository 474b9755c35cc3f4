"""The fields that describe a conversation, in /v1/chat/completions and in /tokenize.

Messages and tools reach the chat template exactly as they were sent, with their extra keys and in their order. The
front end checks them, as it must for Python's callers too. So their types here only describe them in /openapi.json.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict  # Before Python 3.12, pydantic does not accept typing's.

from vattn.runtime.api.calls.validation import JsonObject, RequestModel, Switch, Text
from vattn.runtime.prompts import Chat
from vattn.runtime.tool_choice import TOOL_NAME_PATTERN


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImageUrl(TypedDict):
    url: str


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[dict[str, Any] | str | None]


class EarlierToolCall(TypedDict):
    function: CalledFunction


class Message(TypedDict):
    role: Annotated[str, Field(min_length=1, examples=["system", "user", "assistant", "tool"])]
    content: NotRequired[str | list[TextPart | ImagePart] | None]
    tool_calls: NotRequired[list[EarlierToolCall] | None]


class FunctionName(TypedDict):
    name: Annotated[str, Field(pattern=f"^{TOOL_NAME_PATTERN}$")]


class Function(FunctionName):
    parameters: NotRequired[dict[str, Any] | None]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class NamedToolChoice(TypedDict):
    type: Literal["function"]
    function: FunctionName


Messages = SkipValidation[Annotated[list[Message], Field(min_length=1)]]


class ConversationFields(RequestModel):
    """All but `messages`, which only a chat completion requires."""

    tools: SkipValidation[list[Tool] | None] = None
    tool_choice: SkipValidation[Literal["auto", "none", "required"] | NamedToolChoice | None] = None
    parallel_tool_calls: Switch = True
    add_generation_prompt: Switch | None = None
    continue_final_message: Switch = False
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: Text | None = None

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> Chat:
        return Chat(
            messages,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs or {},
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
        )
