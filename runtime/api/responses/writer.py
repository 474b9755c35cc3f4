"""Writes a response from the events of its one choice."""

import time
from collections.abc import Mapping, Sequence

from vattn.runtime.api.calls.adapter import ResponseWriter
from vattn.runtime.api.calls.events import (
    Event,
    Finish,
    Reasoning,
    Start,
    Text,
    Tokens,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.responses import wire
from vattn.runtime.api.responses.output_items import (
    CustomToolCallItem,
    ItemEvents,
    MessageItem,
    Outcome,
    OutputItem,
    ReasoningItem,
    TextItem,
    ToolCallItem,
)
from vattn.runtime.api.responses.tools import Tool
from vattn.runtime.text.chat.reasoning import REASONING_FORMATS
from vattn.runtime.text.tokenizer import Tokenizer

END_MARKERS = {each.end for each in REASONING_FORMATS.values()}
MAX_MARKER_LENGTH = max(map(len, END_MARKERS))


class ItemsWriter(ResponseWriter):
    """One item is open at a time. Each part that it returns for a stream is one whole event."""

    def __init__(self, head: str, stream: bool, tools: Mapping[str, Tool], tokenizer: Tokenizer) -> None:
        self._head, self._stream, self._tools = head, stream, tools
        self._items: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._reasoning_tokens = _ReasoningTokenCounter(tokenizer)
        self._num_events, self._finish_reason = 0, ""

    def write(self, choice: int, events: Sequence[Event], usage: Usage) -> list[str]:
        self._reasoning_tokens.add(events)
        parts = []
        # A group has its text before its tool calls, even if the text follows the end of the open tool call.
        for event in sorted(events, key=lambda each: not self._continues_tool_call(each)):
            if isinstance(event, Start) and self._stream:
                response = wire.response_json(self._head, "in_progress")
                parts += [self._response_event(kind, response) for kind in ("created", "in_progress")]
            for kind, fields in self._apply(event):
                if self._stream:
                    parts.append(wire.event(f"response.{kind}", self._next_number(), fields))
        return parts

    def end(self, usage: Usage) -> list[str]:
        outcome: Json = {"usage": self._usage_json(usage)}
        if self._outcome == "completed":
            outcome["completed_at"] = int(time.time())
        else:
            outcome["incomplete_details"] = {"reason": "max_output_tokens" if self._finish_reason == "length" else None}
        response = wire.response_json(self._head, self._outcome, (item.json() for item in self._items), **outcome)
        return [self._response_event(self._outcome, response) if self._stream else response]

    @property
    def _outcome(self) -> Outcome:
        return "completed" if self._finish_reason in ("stop", "tool_calls") else "incomplete"

    def _continues_tool_call(self, event: Event) -> bool:
        if not isinstance(self._open, ToolCallItem):
            return False
        if isinstance(event, ToolCallArguments):
            return event.index == self._open.start.index
        return isinstance(event, ToolCallEnd) and event.id == self._open.start.id

    def _apply(self, event: Event) -> ItemEvents:
        match event:
            case Text():
                return self._add_text(MessageItem, event.text)
            case Reasoning():
                return self._add_text(ReasoningItem, event.text)
            case ToolCallStart():
                tool = self._tools[event.name]
                kind = CustomToolCallItem if tool.is_custom else ToolCallItem
                return self._begin(kind(len(self._items), event, tool))
            case ToolCallArguments() if self._open:
                return self._open.add(event.text)
            case ToolCallEnd():
                return self._close("completed")
            case Finish():
                self._finish_reason = event.reason
                empty_reply = [] if self._items else self._begin(MessageItem(0))
                return empty_reply + self._interrupt(self._outcome)
        return []

    def _add_text(self, kind: type[TextItem], text: str) -> ItemEvents:
        if isinstance(self._open, kind):
            return self._open.add(text)
        item = kind(len(self._items))
        return self._begin(item) + item.add(text)

    def _begin(self, item: OutputItem) -> ItemEvents:
        closing = self._interrupt("completed")
        self._items.append(item)
        self._open = item
        return closing + item.open()

    def _interrupt(self, outcome_of_text: Outcome) -> ItemEvents:
        """Close the open item. If that is a tool call, it has had no `ToolCallEnd`, so it is not complete."""
        return self._close("incomplete" if isinstance(self._open, ToolCallItem) else outcome_of_text)

    def _close(self, outcome: Outcome) -> ItemEvents:
        item, self._open = self._open, None
        return item.close(outcome) if item else []

    def _response_event(self, kind: str, response: str) -> str:
        return wire.response_event(f"response.{kind}", self._next_number(), response)

    def _next_number(self) -> int:
        self._num_events += 1
        return self._num_events - 1

    def _usage_json(self, usage: Usage) -> Json:
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens.count},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


class _ReasoningTokenCounter:
    """Counts the tokens up to the end of the reasoning's end marker, which may lie anywhere in a group of events."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._num_tokens, self._last_text = 0, ""
        self._has_reasoning = self._has_ended = False

    @property
    def count(self) -> int:
        return self._num_tokens if self._has_reasoning else 0

    def add(self, events: Sequence[Event]) -> None:
        if self._has_ended:
            return
        for event in events:  # A group's tokens come after its text.
            if isinstance(event, Reasoning):
                self._has_reasoning = True
            elif isinstance(event, Text | ToolCallStart) and not self._has_reasoning:
                self._has_ended = True
                return
            elif isinstance(event, Tokens):
                self._has_ended = any(map(self._count_and_find_end, event.ids))

    def _count_and_find_end(self, token_id: int) -> bool:
        self._num_tokens += 1
        self._last_text = self._last_text[-MAX_MARKER_LENGTH:] + self._tokenizer.token_text(token_id)
        return any(marker in self._last_text for marker in END_MARKERS)
