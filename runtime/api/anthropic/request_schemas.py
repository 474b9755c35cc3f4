"""The shapes of messages and tools, for /openapi.json only. `conversation.py` checks them as it converts them.

Pydantic does not check them, because it would hold the GIL for the whole of a list with millions of entries.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict  # Before Python 3.12, pydantic does not accept typing's.

from vattn.runtime.tool_choice import TOOL_NAME_PATTERN


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(TypedDict):
    type: Literal["redacted_thinking"]


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MediaBlock(TypedDict):
    type: Literal["image", "document"]


class ToolReferenceBlock(TypedDict):
    type: Literal["tool_reference"]
    tool_name: str


class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[str | list[TextBlock | MediaBlock | ToolReferenceBlock] | None]
    is_error: NotRequired[bool | None]


class InputMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | list[TextBlock | MediaBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock]


class CustomTool(TypedDict):
    type: NotRequired[Literal["custom"] | None]
    name: Annotated[str, Field(pattern=f"^{TOOL_NAME_PATTERN}$")]
    description: NotRequired[str | None]
    input_schema: dict[str, Any]
    strict: NotRequired[bool | None]
