"""The items of a response's output. `open`, `add` and `close` each return the events that tell a stream of the step."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from vattn.runtime.api.calls.events import ToolCallStart
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.responses.tools import CUSTOM_ARGUMENT, Tool

ItemEvents = list[tuple[str, Json]]  # The type of each, without "response.", and its fields.
Outcome = Literal["completed", "incomplete"]


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class OutputItem(ABC):
    id_prefix: ClassVar[str]
    text_event: ClassVar[str]  # The type of its ".delta" and ".done" events.

    def __init__(self, output_index: int) -> None:
        self._id, self._status, self._index = new_id(self.id_prefix), "in_progress", output_index
        self._place: Json = {"item_id": self._id, "output_index": output_index}
        self._fragments: list[str] = []

    @abstractmethod
    def json(self) -> Json: ...

    @abstractmethod
    def close(self, outcome: Outcome) -> ItemEvents: ...

    def open(self) -> ItemEvents:
        return [("output_item.added", {"output_index": self._index, "item": self.json()})]

    def add(self, text: str) -> ItemEvents:
        self._fragments.append(text)
        return [(f"{self.text_event}.delta", self._text_event_fields(delta=text))]

    @property
    def _text(self) -> str:
        return "".join(self._fragments)

    def _text_event_fields(self, **fields: str) -> Json:
        return self._place | fields

    def _done(self) -> ItemEvents:
        return [("output_item.done", {"output_index": self._index, "item": self.json()})]


class TextItem(OutputItem):
    """An item whose text is its one content part."""

    def __init__(self, output_index: int) -> None:
        super().__init__(output_index)
        self._place["content_index"] = 0

    @abstractmethod
    def _part(self) -> Json: ...

    def open(self) -> ItemEvents:
        return [*super().open(), ("content_part.added", self._place | {"part": self._part()})]

    def close(self, outcome: Outcome) -> ItemEvents:
        self._status = outcome
        return [
            (f"{self.text_event}.done", self._text_event_fields(text=self._text)),
            ("content_part.done", self._place | {"part": self._part()}),
            *self._done(),
        ]

    def _common_fields(self) -> Json:
        content = [] if self._status == "in_progress" else [self._part()]
        return {"id": self._id, "status": self._status, "content": content}


class ReasoningItem(TextItem):
    id_prefix, text_event = "rs", "reasoning_text"

    def json(self) -> Json:
        return {"type": "reasoning", "summary": [], **self._common_fields()}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}


class MessageItem(TextItem):
    id_prefix, text_event = "msg", "output_text"

    def json(self) -> Json:
        return {"type": "message", "role": "assistant", **self._common_fields()}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}

    def _text_event_fields(self, **fields: str) -> Json:
        return {**self._place, **fields, "logprobs": []}


class ToolCallItem(OutputItem):
    """A call of a function."""

    id_prefix, text_event = "fc", "function_call_arguments"
    item_type, text_field = "function_call", "arguments"

    def __init__(self, output_index: int, start: ToolCallStart, tool: Tool) -> None:
        super().__init__(output_index)
        self.start, self._tool = start, tool

    def json(self) -> Json:
        item = {"type": self.item_type, "id": self._id, "status": self._status, "call_id": self.start.id}
        item |= {"name": self._tool.name, self.text_field: self._text}
        return item | ({"namespace": self._tool.namespace} if self._tool.namespace else {})

    def close(self, outcome: Outcome) -> ItemEvents:
        """A tool call that is cut off gets no ".done" events, because an agent runs the tool when it sees one."""
        self._status = outcome
        if outcome == "incomplete":
            return []
        return [(f"{self.text_event}.done", self._place | {self.text_field: self._text}), *self._done()]


class CustomToolCallItem(ToolCallItem):
    """The model writes `{"input": "..."}`, and the client gets the text inside that string as it is written."""

    id_prefix, text_event = "ctc", "custom_tool_call_input"
    item_type, text_field = "custom_tool_call", "input"

    _OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
    # Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
    _CHARACTERS = re.compile(
        r'(?:[^"\\]+|\\["\\/bfnrt]|(?i:\\ud[89ab][0-9a-f]{2}\\u[0-9a-f]{4}|\\u(?!d[89ab])[0-9a-f]{4}))*+'
    )

    def __init__(self, output_index: int, start: ToolCallStart, tool: Tool) -> None:
        super().__init__(output_index, start, tool)
        self._arguments = ""
        self._decoded_to = 0  # A position in the arguments. It is 0 until the string has begun.

    def add(self, text: str) -> ItemEvents:
        self._arguments += text
        if not self._decoded_to and (opening := self._OPENING.match(self._arguments)):
            self._decoded_to = opening.end()
        if not self._decoded_to or not (run := self._CHARACTERS.match(self._arguments, self._decoded_to)) or not run[0]:
            return []
        self._decoded_to = run.end()
        return super().add(json.loads(f'"{run[0]}"', strict=False))

    def close(self, outcome: Outcome) -> ItemEvents:
        if outcome == "incomplete":
            self._fragments.clear()  # Unlike JSON, a part of a text looks like a whole one, and a tool would accept it.
            return super().close(outcome)
        # If the model has made up other arguments, the tool gets them as they are, and can tell it what is wrong.
        value = json.loads(self._arguments, strict=False).get(CUSTOM_ARGUMENT)
        rest = (value if isinstance(value, str) else self._arguments)[len(self._text) :]
        return (super().add(rest) if rest else []) + super().close(outcome)
