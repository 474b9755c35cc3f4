"""Writes large JSON as a list of short strings.

`json.dumps` holds the GIL until it is done, so one large document would stop every other thread for seconds. Parts
can also be shared: the n choices of a prompt all refer to one copy of its log-probabilities.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

Json = dict[str, Any]

ITEMS_PER_PART = 8  # With 20 log-probabilities in each, that takes about as long as a thread waits for the GIL.
SCALARS_PER_PART = 256
PIECE_CHARACTERS = 2**18  # What is sent at a time.

# It writes ASCII only, because some clients would end a line at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class JsonParts(list[str]):
    """Text that is already JSON, or a comma-separated run of an array's items."""


def encode_items(items: Iterable[object], items_per_part: int = ITEMS_PER_PART) -> JsonParts:
    """The items of an array without its brackets, for `json_array`. They are taken from `items` a few at a time."""
    parts, remaining = JsonParts(), iter(items)
    while some := list(itertools.islice(remaining, items_per_part)):
        parts.append("," * bool(parts) + to_json(some)[1:-1])
    return parts


def json_array(runs: Iterable[JsonParts]) -> JsonParts:
    """An array of the items in all the runs."""
    parts = JsonParts(["["])
    for run in filter(None, runs):
        if len(parts) > 1:
            parts.append(",")
        parts += run
    parts.append("]")
    return parts


def json_object(fields: Json) -> JsonParts:
    """An object, in which the values that are `JsonParts` are taken as they are."""
    if JsonParts not in map(type, fields.values()):
        return JsonParts([to_json(fields)])
    parts = JsonParts()
    for name, value in fields.items():
        parts.append(f'{"," if parts else "{"}"{name}":')
        parts += value if type(value) is JsonParts else [to_json(value)]
    parts.append("}")
    return parts


def join_into_pieces(parts: list[str]) -> Iterator[str]:
    """Join parts into pieces of a size that is worth sending, one piece at a time."""
    start = size = 0
    for end, part in enumerate(parts, 1):
        size += len(part)
        if size >= PIECE_CHARACTERS or end == len(parts):
            yield "".join(parts[start:end])
            start, size = end, 0
