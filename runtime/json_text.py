"""Parses JSON that a client has sent, without holding the GIL for seconds."""

import itertools
import json
import json.scanner
from collections.abc import Callable
from typing import Any

SHORT_CHARACTERS = 2**15  # `json.loads` parses this much in under a millisecond.
LONG_CHARACTERS = 2**20  # Above this, numbers get hooks too, although that makes token ids slower to parse.
MAX_VALUES = 2**20  # Lists, objects and floats. Each takes tens of times the memory of its text.
MANY_LISTS_AND_STRINGS = 2**18


def read_json_text(data: bytes | str, **hooks: Any) -> Any:
    """Like `json.loads`. Its C parser lets other threads run only while it calls Python, so long text gets hooks."""
    if len(data) <= LONG_CHARACTERS:
        return json.loads(data, object_hook=(lambda each: each) if len(data) > SHORT_CHARACTERS else None, **hooks)
    count = itertools.count(1)

    def counted(make: Callable[..., Any]) -> Callable[..., Any]:
        def make_and_count(*arguments: Any) -> Any:
            if next(count) > MAX_VALUES:
                raise ValueError(f"it has over {MAX_VALUES} lists, objects and fractions")
            return make(*arguments)

        return make_and_count

    def parse_int(digits: str) -> int:  # Given `int` itself, the parser would call no Python.
        return int(digits)

    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "surrogatepass")
    decoder: Any = json.JSONDecoder(object_hook=counted(dict), parse_float=counted(float), parse_int=parse_int, **hooks)
    if text.count("[") + text.count('"') > MANY_LISTS_AND_STRINGS:  # Neither has a hook, so use the Python parser.
        decoder.parse_array = counted(decoder.parse_array)
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)
