"""The rows of the output, in OpenAI's batch format. It is a stored format too: a resumed job reads `id` and `error`."""

import contextlib
import json
from typing import NamedTuple

from vattn.deploy.batch.entries import RESPONSES, Entry
from vattn.runtime.api.calls.json_parts import Json, to_json
from vattn.runtime.api.openai.errors import error_json


class Row(NamedTuple):
    line: int  # the line of the input that it answers
    data: bytes  # as it is stored, with its newline
    error: str | None = None  # the message, if it is an error row
    tokens: int = 0  # the number of generated tokens


def row_id(job_id: str, line: int | str) -> str:
    return f"batch_req_{job_id}_{line}"


def read_row(data: bytes, job_id: str) -> Row | None:
    """Parse one line of a stored file. Return None unless it is a whole row of this job."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        row = json.loads(data)
        line = int(row["id"].rpartition("_")[2])
        if row["id"] == row_id(job_id, line) and data.endswith(b"\n"):
            return Row(line, data, row["error"] and row["error"]["message"])
    return None


def could_start_row(data: bytes, job_id: str = "") -> bool:
    """Whether `data` begins like a row of this job, or else of any job. A power cut may leave zeros for its end."""
    data, start = data.rstrip(b"\0"), f'{{"id":"batch_req_{job_id}'.encode()
    return data.startswith(start) or start.startswith(data)


def answer_row(job_id: str, entry: Entry, body: Json) -> Row:
    tokens = body["usage"]["output_tokens" if entry.url == RESPONSES else "completion_tokens"]
    return Row(entry.line, _encode(job_id, entry, 200, body, None), None, tokens)


def error_row(job_id: str, entry: Entry, status: int, body: Json) -> Row:
    """Some programs look at the status code and some at `error`, so both report the failure."""
    message = f"Line {entry.line}: {body['error']['message']}"
    code = body["error"]["code"] or ("invalid_request" if status < 500 else "server_error")
    error = {"code": code, "message": message, "line": entry.line}
    return Row(entry.line, _encode(job_id, entry, status, body, error), message)


def invalid_entry_row(job_id: str, entry: Entry) -> Row:
    return error_row(job_id, entry, 400, error_json(400, str(entry.fault), entry.code))


def _encode(job_id: str, entry: Entry, status: int, body: Json, error: Json | None) -> bytes:
    response = {"status_code": status, "request_id": f"req_{job_id}_{entry.line}", "body": body}
    row = {"id": row_id(job_id, entry.line), "custom_id": entry.custom_id, "response": response, "error": error}
    return (to_json(row) + "\n").encode()
