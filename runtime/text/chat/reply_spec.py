"""What the reply to one chat may hold. The parsers and the grammar are both built from this."""

from dataclasses import dataclass, field

from vattn.runtime.text.chat.reasoning import ReasoningFormat
from vattn.runtime.text.tool_formats.base import ToolCallLayout, ToolFormat
from vattn.runtime.tool_choice import ToolConfig


@dataclass(frozen=True)
class ReplySpec:
    tools: ToolConfig = field(default_factory=ToolConfig)
    tool_format: ToolFormat | None = None  # None if no tool may be called
    call_layout: ToolCallLayout | None = None  # how the chat template spaces that format
    space_before_calls: str = ""  # what the template would write between the prompt and a tool call
    reasoning: ReasoningFormat | None = None  # None if the reply cannot have reasoning
    prefilled_reasoning: str | None = None  # The prompt ends inside the reasoning, after this much of it.
    prefilled_answer: str = ""  # The prompt ends inside the answer, after this much of it.

    @property
    def markers(self) -> list[str]:
        """The markers that the parsers must see, even if they are special tokens."""
        markers = self.reasoning.markers if self.reasoning else []
        return markers + (self.tool_format.markers if self.tool_format else [])
