"""Gemma 4's format. The arguments are like JSON, but keys are bare, and strings are raw text between two markers."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from vattn.runtime.text.json_schema import Schema
from vattn.runtime.text.tool_formats.base import NameFirstFormat
from vattn.runtime.text.tool_formats.json_values import SCALAR, WORDS, is_json, read_json_value, to_json
from vattn.runtime.text.tool_formats.reader import NotAToolCallError, Parse, TextReader

QUOTE = '<|"|>'
MAX_DEPTH = 64  # of nested objects and arrays
_KEY_CHARACTERS = re.compile(r"[^:,<{}\[\]]*")


def write_value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{write_value(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(write_value, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else to_json(value)


class GemmaFormat(NameFirstFormat):
    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return write_value(arguments)

    def _read_arguments(self, reader: TextReader, schema: Schema, emit: Callable[[str], None]) -> Parse[None]:
        yield from reader.expect("{")
        yield from _read_members(reader, "{}", emit, depth=1)


def _read_members(reader: TextReader, brackets: str, emit: Callable[[str], None], depth: int) -> Parse[None]:
    """Read an object or an array whose first bracket has been read, and pass it to `emit` as fragments of JSON."""
    if depth > MAX_DEPTH:
        raise NotAToolCallError
    emit(brackets[0])
    is_first = True
    while not (yield from reader.at_end()) and not (yield from reader.peek(brackets[1])):
        if not is_first:
            yield from reader.expect(",")
            emit(", ")
        if brackets == "{}":
            if not (yield from _read_string(reader, emit)):
                emit(to_json((yield from reader.take(_KEY_CHARACTERS)).strip()))
            yield from reader.expect(":")
            emit(": ")
        yield from _read_value(reader, emit, depth)
        is_first = False
    yield from reader.expect(brackets[1])
    emit(brackets[1])


def _read_value(reader: TextReader, emit: Callable[[str], None], depth: int) -> Parse[None]:
    if (yield from _read_string(reader, emit)):
        return
    for brackets in "{}", "[]":
        if (yield from reader.accept(brackets[0])):
            return (yield from _read_members(reader, brackets, emit, depth + 1))
    word = yield from reader.take(SCALAR)
    yield from reader.wait_for(1)  # Otherwise it may have been cut short.
    if not is_json(value := WORDS.get(word, word)):
        raise NotAToolCallError
    emit(value)


def _read_string(reader: TextReader, emit: Callable[[str], None]) -> Parse[bool]:
    """Read a string if one comes next. The model sometimes writes it as JSON does."""
    yield from reader.skip_space()
    if (yield from reader.peek('"')):
        yield from read_json_value(reader, emit)
        return True
    if not ((yield from reader.peek(QUOTE)) or reader.ends_inside(QUOTE)):
        return False
    yield from reader.expect(QUOTE)
    emit('"')
    while fragment := (yield from reader.take_before(QUOTE)):
        emit(to_json(fragment)[1:-1])
    yield from reader.expect(QUOTE)
    emit('"')
    return True


GEMMA_4 = GemmaFormat(
    name="gemma4", signature=r"<\|tool_call>call:\w+\{", call_start="<|tool_call>call:", call_end="<tool_call|>"
)
