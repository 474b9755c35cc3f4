"""What a tool-call format must define, and the two shapes that formats have."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vattn.runtime.text.json_schema import Schema
from vattn.runtime.text.tool_formats.json_values import read_json_object, read_json_value, to_json
from vattn.runtime.text.tool_formats.reader import MARKER, NotAToolCallError, Parse, TextReader
from vattn.runtime.text.tool_formats.xml_arguments import XmlArguments

_NAME_CHARACTERS = re.compile(r"[A-Za-z0-9_.-]*")


class ToolCallSink(Protocol):
    """Receives a tool call while a format reads it."""

    def start_call(self, name: str) -> Schema:
        """Return the schema of the tool's arguments. Raise NotAToolCallError if there is no such tool."""

    def add_arguments(self, fragment: str) -> None:
        """Take the next fragment of the arguments, as JSON text."""


class ToolCallLayout(NamedTuple):
    """The exact text around the names and the arguments of a reply's tool calls."""

    before_first_name: str
    after_name: str
    between_calls: str  # from one tool call's arguments to the next one's name
    after_last_arguments: str
    python_literals: bool = False  # XML arguments have True, False and None in place of JSON's words.


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """A reply's tool calls are written as `list_start`, the calls with `separator` between them, and `list_end`.

    Each one lies between `call_start` and `call_end`. The parser accepts any white space in and around these texts.
    """

    name: str
    signature: str  # a regex that finds this format in what a chat template writes for a tool call
    list_start: str = ""
    call_start: str = ""
    call_end: str = ""
    separator: str = ""
    list_end: str = ""
    xml_arguments: XmlArguments | None = None  # None if the arguments are a JSON object
    # Set for a format with no marker of its own. The tool calls are then the whole reply, and may follow this text.
    optional_prefix: str | None = None

    @property
    def start_marker(self) -> str:
        """The text at which the parser takes the reply to turn from content to tool calls."""
        found = MARKER.match(self.list_start + self.call_start)
        return found[0] if found else "{"

    @property
    def markers(self) -> list[str]:
        """The markers that the parser must see, even if they are special tokens."""
        return MARKER.findall(self.write_calls([("f", {"k": "v"})] * 2))

    @property
    def layout(self) -> ToolCallLayout:
        """The usual layout. A chat template may space it differently."""
        before_name, after_name, after_arguments = self._text_in_call()
        call_start, call_end = self.call_start + before_name, after_arguments + self.call_end
        between_calls = call_end + self.separator + call_start
        return ToolCallLayout(self.list_start + call_start, after_name, between_calls, call_end + self.list_end)

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return self.xml_arguments.write(arguments) if self.xml_arguments else to_json(arguments)

    def write_calls(self, calls: Sequence[tuple[str, Mapping[str, Any] | str]]) -> str:
        """Write tool calls, given as names and arguments. Arguments that are text are written unchanged."""
        layout = self.layout
        written = (
            name + layout.after_name + (arguments if isinstance(arguments, str) else self.write_arguments(arguments))
            for name, arguments in calls
        )
        return layout.before_first_name + layout.between_calls.join(written) + layout.after_last_arguments

    @abstractmethod
    def read_call(self, reader: TextReader, sink: ToolCallSink) -> Parse[None]:
        """Read what lies between `call_start` and `call_end`, or raise NotAToolCallError."""

    @abstractmethod
    def _text_in_call(self) -> tuple[str, str, str]:
        """The fixed text before the name, after the name and after the arguments."""


@dataclass(frozen=True, kw_only=True)
class JsonObjectFormat(ToolFormat):
    """A tool call is one JSON object, which holds the name and the arguments."""

    arguments_key: str = "arguments"

    def read_call(self, reader: TextReader, sink: ToolCallSink) -> Parse[None]:
        """Models mix the formats up, so the keys may come in any order, and the arguments under either usual key."""
        has_name = has_arguments = False
        early_arguments: list[str] = []  # those that come before the name
        yield from reader.expect("{")
        while True:
            key = yield from _read_string(reader)
            yield from reader.expect(":")
            if key == "name" and not has_name:
                sink.start_call((yield from _read_string(reader)))
                sink.add_arguments("".join(early_arguments))
                has_name = True
            elif key in ("arguments", "parameters") and not has_arguments:
                emit: Callable[[str], None] = sink.add_arguments if has_name else early_arguments.append
                yield from read_json_object(reader, emit)
                has_arguments = True
            else:
                yield from read_json_value(reader)
            yield from reader.skip_space()
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("}")
        if not has_name:
            raise NotAToolCallError
        if not has_arguments:
            sink.add_arguments("{}")

    def _text_in_call(self) -> tuple[str, str, str]:
        return '{"name": "', f'", "{self.arguments_key}": ', "}"


@dataclass(frozen=True, kw_only=True)
class NameFirstFormat(ToolFormat):
    """A tool call is the bare name, then `after_name`, then the arguments."""

    after_name: str = ""
    id_marker: str | None = None  # This marker and an id may come directly after the name.

    @property
    def markers(self) -> list[str]:
        return [*super().markers, *filter(None, [self.id_marker])]

    def read_call(self, reader: TextReader, sink: ToolCallSink) -> Parse[None]:
        yield from reader.skip_space()
        name = yield from reader.take(_NAME_CHARACTERS)
        yield from reader.wait_for(1)  # Otherwise the name may have been cut short.
        if self.id_marker and (yield from reader.accept(self.id_marker)):
            yield from reader.take(_NAME_CHARACTERS)
        yield from reader.expect(self.after_name)
        yield from self._read_arguments(reader, sink.start_call(name), sink.add_arguments)

    def _read_arguments(self, reader: TextReader, schema: Schema, emit: Callable[[str], None]) -> Parse[None]:
        if self.xml_arguments:
            yield from self.xml_arguments.read(reader, schema, MARKER.findall(self.call_end)[0], emit)
        else:
            yield from read_json_object(reader, emit)

    def _text_in_call(self) -> tuple[str, str, str]:
        return "", self.after_name, ""


def _read_string(reader: TextReader) -> Parse[str]:
    yield from reader.expect('"')
    reader.position -= 1
    string: str = json.loads((yield from read_json_value(reader)))
    return string
