"""Arguments that are written as tags, with strings unquoted. Only the tool's schema can tell 12 from "12"."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vattn.runtime.text.json_schema import Schema, property_types
from vattn.runtime.text.tool_formats.json_values import WORDS, is_json, read_json_value, to_json
from vattn.runtime.text.tool_formats.reader import OutputEndedError, Parse, TextReader

_KEY_CHARACTERS = re.compile(r"[^<>\n]*")
_NUMBER_CHARACTERS = re.compile(r"-?(\d[\d.eE+-]*)?")


@dataclass(frozen=True)
class XmlArguments:
    """Each argument is `before_key`, its key, `before_value`, its value and `after_value`."""

    before_key: str
    before_value: str
    after_value: str

    @property
    def value_end_tag(self) -> str:
        return self.after_value.strip()

    @property
    def padding(self) -> str:
        """The line break on each side of a value that is not part of it, if the format has one."""
        return self.after_value[: self.after_value.index(self.value_end_tag)]

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.before_key + key + self.before_value + self.write_value(value) + self.after_value
            for key, value in arguments.items()
        )

    @staticmethod
    def write_value(value: object, python_literals: bool = False) -> str:
        is_word = value is None or isinstance(value, bool)
        return str(value) if isinstance(value, str) or (is_word and python_literals) else to_json(value)

    def read(self, reader: TextReader, schema: Schema, end_tag: str, emit: Callable[[str], None]) -> Parse[None]:
        """Read the arguments up to `end_tag`, and pass them to `emit` as fragments of a JSON object."""
        emit("{")
        separator = ""
        while not (yield from reader.at_end()) and (yield from reader.accept(self.before_key)):
            key = (yield from reader.take(_KEY_CHARACTERS)).strip()
            yield from reader.expect(self.before_value)
            yield from reader.accept(self.padding)
            emit(f"{separator}{to_json(key)}: ")
            separator, types = ", ", property_types(schema, key)
            if "string" not in types and (yield from _at_container(reader)):
                yield from read_json_value(reader, emit)
                yield from reader.expect(self.after_value)
            else:
                value = _TypedValue(types, emit)
                yield from self._read_text(reader, end_tag, value.add)
                value.finish()
        if reader.position < len(reader.text) and reader.ends_inside(self.before_key):
            raise OutputEndedError
        emit("}")

    def _read_text(self, reader: TextReader, end_tag: str, emit: Callable[[str], None]) -> Parse[None]:
        """Nothing in a value is escaped, so its end tag counts only if the next argument or `end_tag` follows."""
        tag, padding, held = self.value_end_tag, self.padding, ""
        while True:
            while fragment := (yield from reader.take_before(tag)):
                text = (held + fragment).removesuffix(padding)
                held = (held + fragment)[len(text) :]
                emit(text)
            yield from reader.expect(tag)
            after_tag = reader.position
            yield from reader.skip_space()
            for following in (self.before_key, end_tag):
                if (yield from reader.peek(following)) or reader.ends_inside(following):
                    return
            emit(held + tag)
            reader.position, held = after_tag, ""


def _at_container(reader: TextReader) -> Parse[bool]:
    start = reader.position
    yield from reader.skip_space()
    found = reader.text.startswith(("{", "["), reader.position)
    reader.position = start
    return found


class _TypedValue:
    """Turns a value's text into JSON. It is a string unless it spells a value of another type that the schema allows.

    The text is held back only for as long as that is undecided, so long strings are streamed.
    """

    def __init__(self, types: frozenset[str], emit: Callable[[str], None]) -> None:
        self._types, self._emit = types, emit
        self._held, self._is_string = "", False

    def add(self, text: str) -> None:
        if self._is_string:
            self._emit(to_json(text)[1:-1])
            return
        self._held += text
        if (start := self._held.strip()) and not self._may_be_other_type(start):
            self._is_string = True
            self._emit(to_json(self._held)[:-1])

    def finish(self) -> None:
        text = self._held.strip()
        value = WORDS.get(text, text)
        if self._is_string:
            self._emit('"')
        else:
            self._emit(value if self._may_be_other_type(text) and is_json(value) else to_json(self._held))

    def _may_be_other_type(self, start: str) -> bool:
        if start.startswith(("{", "[")):
            return ("object" if start[0] == "{" else "array") in self._types
        if _NUMBER_CHARACTERS.fullmatch(start):
            return bool(self._types & {"integer", "number"})
        words = [value for word, value in WORDS.items() if word.startswith(start)]
        return any(("null" if value == "null" else "boolean") in self._types for value in words)
