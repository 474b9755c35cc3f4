"""A row of the output, in OpenAI's batch format. It is a stored format too: a resumed job reads `id` and `error`."""

from typing import NamedTuple

from vattn.deploy.batch.entries import Entry
from vattn.runtime.api.openai.call import to_json
from vattn.runtime.api.openai.errors import Json, error_json


class Row(NamedTuple):
    data: bytes  # with its newline
    error: str | None = None
    tokens: int = 0


def row_id(job_id: str, line: int | str) -> str:
    return f"batch_req_{job_id}_{line}"


def opening(job_id: str) -> bytes:
    """How each of a job's rows begins."""
    return to_json({"id": row_id(job_id, "")}).removesuffix('"}').encode()


def answer_row(job_id: str, entry: Entry, body: Json) -> Row:
    return Row(_encode(job_id, entry, 200, body, None), None, body["usage"]["completion_tokens"])


def error_row(job_id: str, entry: Entry, status: int, body: Json) -> Row:
    """Some programs look at the status and some at `error`, so both tell of it."""
    message = f"Line {entry.line}: {body['error']['message']}"
    code = body["error"]["code"] or ("invalid_request" if status < 500 else "server_error")
    return Row(_encode(job_id, entry, status, body, {"code": code, "message": message, "line": entry.line}), message)


def fault_row(job_id: str, entry: Entry) -> Row:
    return error_row(job_id, entry, 400, error_json(400, str(entry.fault), entry.code))


def _encode(job_id: str, entry: Entry, status: int, body: Json, error: Json | None) -> bytes:
    response = {"status_code": status, "request_id": f"req_{job_id}_{entry.line}", "body": body}
    row = {"id": row_id(job_id, entry.line), "custom_id": entry.custom_id, "response": response, "error": error}
    return (to_json(row) + "\n").encode()
