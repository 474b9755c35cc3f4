"""The request fields that /v1/messages and /v1/messages/count_tokens share: all that make up the prompt."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict  # Before Python 3.12, pydantic does not accept typing's.

from vattn.runtime.api.anthropic.conversation import chat_messages, chat_tools
from vattn.runtime.api.anthropic.request_schemas import CustomTool, InputMessage, TextBlock
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.validation import JsonObject, RequestModel, Switch, Text, must_be
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.prompts import Chat, ToolChoice

# These label a request, or are hints for Anthropic's own service.
IGNORED = frozenset(
    {"cache_control", "context_management", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"}
    | {"betas", "billing_policy", "fallback_credit_token", "fallbacks", "server_timeout_minutes"}
)
# These need tools or state on the server. Each comes with its values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": (),
    "thread": (),
}


class ToolUseChoice(RequestModel):
    type: Annotated[Literal["auto", "any", "tool", "none"], must_be("auto, any, tool or none")]
    name: Text | None = None
    disable_parallel_tool_use: Switch = False

    def for_chat(self, has_tools: bool) -> ToolChoice:
        if self.type in ("any", "tool") and not has_tools:
            raise InvalidRequestError(f"tool_choice has the type {self.type}, but there are no tools.")
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(RequestModel):
    ignored: ClassVar[frozenset[str]] = frozenset({"budget_tokens", "display"})

    type: Annotated[
        Literal["enabled", "adaptive", "between_tools", "disabled"],
        must_be("enabled, adaptive, between_tools or disabled"),
    ]


class OutputFormat(TypedDict):  # A model cannot have a field named `schema`.
    type: Annotated[Literal["json_schema"], must_be("json_schema")]
    schema: JsonObject


class OutputConfig(RequestModel):
    ignored: ClassVar[frozenset[str]] = frozenset({"task_budget"})

    effort: Text | None = None
    format: OutputFormat | None = None


class PromptFields(RequestModel):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = UNSUPPORTED
    ignored: ClassVar[frozenset[str]] = IGNORED

    messages: SkipValidation[Annotated[list[InputMessage], Field(min_length=1)]]
    system: SkipValidation[str | list[TextBlock] | None] = None
    tools: SkipValidation[list[CustomTool] | None] = None
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # The older place of output_config.format.
    chat_template_kwargs: JsonObject | None = None  # vLLM's addition.

    def chat(self, takes_images: bool = False) -> Chat:
        """A last message of the assistant's is continued."""
        messages = chat_messages(self.system, self.messages, takes_images)
        tools, choice = chat_tools(self.tools), self.tool_choice
        is_continued = bool(messages) and messages[-1]["role"] == "assistant"
        if is_continued and "tool_calls" in messages[-1]:
            raise InvalidRequestError("The last message has a tool_use block. Add a user message with its tool_result.")
        if is_continued and not messages[-1]["content"].strip():
            messages, is_continued = messages[:-1], False
        return Chat(
            messages,
            continue_final_message=is_continued,
            chat_template_kwargs=self._template_variables(),
            tools=tools,
            tool_choice=choice.for_chat(bool(tools)) if choice else None,
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
        )

    def _template_variables(self) -> Json:
        """Unlike OpenAI's reasoning_effort, an effort does not turn thinking on."""
        variables: Json = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return variables | (self.chat_template_kwargs or {})
