"""Reads a JSON value while it is being generated."""

import json
import re
from collections.abc import Callable

from vattn.runtime.text.tool_formats.reader import NotAToolCallError, Parse, TextReader

_IN_STRING = re.compile(r'"|[^"\\]+')
_OUTSIDE_STRINGS = re.compile(r'[\[\]{}"]|[\s\w,:.+-]+')
SCALAR = re.compile(r"[\w.+-]*")
_ESCAPED_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_DEPTH_CHANGES = {"{": 1, "[": 1, "}": -1, "]": -1}
_decode = json.JSONDecoder(parse_int=str, parse_constant=int).decode  # accepts a number of any size, but not NaN

# Some templates write Python's words. Other spellings are strings, as "none" is in an optional enum of levels.
WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


def to_json(value: object) -> str:
    """JSON as chat templates write it."""
    return json.dumps(value, ensure_ascii=False)


def is_json(text: str) -> bool:
    try:
        _decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def read_json_value(reader: TextReader, emit: Callable[[str], None] = lambda _: None) -> Parse[str]:
    """Return the next value as the model wrote it, and pass it to `emit` in fragments as it comes.

    The one change is that raw control characters in strings are escaped. Models write those in multi-line text.
    """
    yield from reader.skip_space()
    fragments: list[str] = []
    depth, in_string = 0, False
    while depth or in_string or not fragments:
        yield from reader.wait_for(1)
        first = reader.text[reader.position]
        if in_string and first == "\\":
            yield from reader.wait_for(2)
            fragment = reader.advance(2)
        elif not in_string and not depth and first not in '{["':
            fragment = yield from reader.take(SCALAR)
        elif found := (_IN_STRING if in_string else _OUTSIDE_STRINGS).match(reader.text, reader.position):
            fragment = reader.advance(len(found[0]))
            if in_string:
                fragment = fragment.translate(_ESCAPED_CONTROLS)
            else:
                depth += _DEPTH_CHANGES.get(fragment, 0)
            in_string ^= fragment == '"'
        else:
            raise NotAToolCallError
        fragments.append(fragment)
        emit(fragment)
    if not is_json(value := "".join(fragments)):
        raise NotAToolCallError
    return value


def read_json_object(reader: TextReader, emit: Callable[[str], None]) -> Parse[str]:
    yield from reader.expect("{")
    reader.position -= 1
    return (yield from read_json_value(reader, emit))
