"""Parses each line of the input into an entry. The request in its body is checked later, by the API's own code."""

import contextlib
import json
import sqlite3
from collections.abc import Container, Generator, Iterable
from dataclasses import dataclass
from typing import Any

from vattn.deploy.batch.reading import Line
from vattn.runtime.errors import EngineError, InvalidRequestError
from vattn.runtime.sampling_params import brief

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
URLS = (CHAT, COMPLETIONS, RESPONSES, "/v1/embeddings", "/v1/score", "/v1/rerank")
ENVELOPE = {"custom_id", "method", "url", "body"}  # the fields around a request in OpenAI's batch format


@dataclass
class Entry:
    """One line of the input. It has a `url` and a `body`, or else a `fault`."""

    line: int
    custom_id: str | int | None = None
    url: str = ""
    body: str = ""  # JSON text, which takes less memory than objects, and can be pickled however deeply it nests
    fault: str | None = None  # why the line is not a request
    code: str = "invalid_request"  # the error code that goes with `fault`


def read_entries(lines: Iterable[Line]) -> Generator[Entry, None, None]:
    """Parse the lines, and give a fault to each one that repeats an earlier custom_id."""
    # SQLite moves a database without a name to a temporary file when it outgrows a few megabytes.
    with contextlib.closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for entry in map(parse, lines):
            if entry.custom_id is not None and (first := _first_use(seen, entry)) != entry.line:
                fault = f"The custom_id {brief(entry.custom_id)} is already used on line {first}."
                entry = Entry(entry.line, entry.custom_id, fault=fault, code="duplicate_custom_id")
            yield entry


def _first_use(seen: sqlite3.Connection, entry: Entry) -> int:
    """Record the entry's custom_id, and return the first line that has it."""
    key = json.dumps(str(entry.custom_id))
    try:
        if seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, entry.line)).rowcount:
            return entry.line
        return int(seen.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()[0])
    except sqlite3.OperationalError as error:
        raise EngineError(f"Cannot keep the custom_ids in a temporary file: {error}. TMPDIR says where.") from error


def parse(line: Line) -> Entry:
    entry = Entry(line.number, code="invalid_json_line")
    try:
        fields = _fields(line)
        entry.code = "invalid_request"
        entry.custom_id = _custom_id(_int_if_whole(fields.pop("custom_id", None)), line.number)
        if line.fault:
            raise InvalidRequestError(line.fault)
        entry.url, body = _request(fields)
        entry.body = json.dumps(body, ensure_ascii=False)
    except InvalidRequestError as error:
        entry.fault = str(error)
    except RecursionError:
        entry.fault = "It is nested too deeply."
    return entry


def _fields(line: Line) -> dict[str, Any]:
    try:
        fields = json.loads(line.text)
    except json.JSONDecodeError as error:
        cause = f"It is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        raise InvalidRequestError(line.fault or cause) from None
    except ValueError:
        raise InvalidRequestError("It has a number with too many digits.") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError(f"It must be one JSON object, not {brief(fields)}.")
    return fields


def _custom_id(value: Any, line: int) -> str | int:
    if value is None:
        return f"line-{line}"
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InvalidRequestError(f"custom_id must be text or a whole number, not {brief(value)}.")
    return value


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the url and the body of a line, which is in OpenAI's batch format or is a bare body."""
    fields = _without_nulls(fields, ENVELOPE if fields.get("body") is None else fields.keys())
    url = None
    body: Any = fields
    if fields.keys() & ENVELOPE:
        method, url, body = fields.get("method"), fields.get("url"), fields.get("body")
        if not isinstance(body, dict):
            raise InvalidRequestError(f"body must be an object, not {brief(body)}.")
        if misplaced := sorted(fields.keys() - ENVELOPE):
            raise InvalidRequestError(
                f"{brief(misplaced[0])} cannot stand beside body; a request's fields go inside it."
            )
        if method is not None and str(method).upper() != "POST":
            raise InvalidRequestError(f"method must be POST, not {brief(method)}.")
    body = {name: _int_if_whole(value) for name, value in _without_nulls(body, ("prompt", "messages")).items()}
    if url is None:
        if ("prompt" in body) == ("messages" in body):
            raise InvalidRequestError(f"It must have either prompt or messages; it has {brief(list(body))}.")
        url = COMPLETIONS if "prompt" in body else CHAT
    for known in URLS:
        if url in (known, known.removeprefix("/v1")):  # Azure's files leave the version out
            return known, body
    raise InvalidRequestError(f"url must be one of {', '.join(URLS)}, not {brief(url)}.")


def _without_nulls(fields: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    """Drop those of `names` that are null. A table that was saved as JSON has a null for each of its empty cells."""
    return {name: value for name, value in fields.items() if value is not None or name not in names}


def _int_if_whole(value: Any) -> Any:
    """Turn 12.0 into 12. A table saves a column of whole numbers as floats if the column has an empty cell."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
