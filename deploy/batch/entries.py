"""What each line asks for. Whether its body is a valid request is for the API's own checks to say."""

import contextlib
import json
import sqlite3
from collections.abc import Container, Generator, Iterable
from dataclasses import dataclass
from typing import Any

from vattn.deploy.batch.reading import Line
from vattn.runtime.errors import EngineError, InvalidRequestError
from vattn.runtime.sampling_params import brief

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ENVELOPE = {"custom_id", "method", "url", "body"}


@dataclass
class Entry:
    """One line of the input. It has a `url` and a `body`, or else a `fault`."""

    line: int
    custom_id: str | int | None = None
    url: str = ""
    body: str = ""  # as JSON, which takes the least memory and nests as deep as it likes
    fault: str | None = None
    code: str = "invalid_request"


def read_entries(lines: Iterable[Line]) -> Generator[Entry, None, None]:
    # A nameless database moves to a temporary file when it outgrows a few megabytes.
    with contextlib.closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for entry in map(parse, lines):
            if entry.custom_id is not None and (first := _first_use(seen, entry)) != entry.line:
                fault = f"The custom_id {brief(entry.custom_id)} is already used on line {first}."
                entry = Entry(entry.line, entry.custom_id, fault=fault, code="duplicate_custom_id")
            yield entry


def _first_use(seen: sqlite3.Connection, entry: Entry) -> int:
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
        entry.custom_id = _custom_id(_whole(fields.pop("custom_id", None)), line.number)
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
    fields = _without_nulls(fields, ENVELOPE if fields.get("body") is None else fields.keys())
    url = None
    body: Any = fields
    if fields.keys() & ENVELOPE:
        method, url, body = fields.get("method"), fields.get("url"), fields.get("body")
        if not isinstance(body, dict):
            raise InvalidRequestError(f"body must be an object, not {brief(body)}.")
        if strays := sorted(fields.keys() - ENVELOPE):
            raise InvalidRequestError(f"{brief(strays[0])} cannot stand beside body; a request's fields go inside it.")
        if method is not None and str(method).upper() != "POST":
            raise InvalidRequestError(f"method must be POST, not {brief(method)}.")
    body = {name: _whole(value) for name, value in _without_nulls(body, ("prompt", "messages")).items()}
    if url is None:
        if ("prompt" in body) == ("messages" in body):
            raise InvalidRequestError(f"It must have either prompt or messages; it has {brief(list(body))}.")
        url = COMPLETIONS if "prompt" in body else CHAT
    for known in (COMPLETIONS, CHAT):
        if url in (known, known.removeprefix("/v1")):  # Azure's files leave the version out
            return known, body
    raise InvalidRequestError(f"url must be {CHAT} or {COMPLETIONS}, not {brief(url)}.")


def _without_nulls(fields: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    """A table that was saved as JSON has every column in every row, with null where it was empty."""
    return {name: value for name, value in fields.items() if value is not None or name not in names}


def _whole(value: Any) -> Any:
    """In such a table, a column of whole numbers that has a gap is saved as 12.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
