"""Errors in the shape that OpenAI's API gives them."""

from vattn.runtime.api.calls.adapter import ErrorFormat
from vattn.runtime.api.calls.json_parts import Json, to_json
from vattn.runtime.api.common.error_reports import ErrorReport, report_of
from vattn.runtime.api.openai.response_schemas import ErrorResponse

DONE = "data: [DONE]\n\n"  # The last event of every stream.


def error_json(status: int, message: str, code: str | None = None) -> Json:
    message = message.encode(errors="backslashreplace").decode()  # It may quote a lone surrogate.
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_body(error: BaseException) -> tuple[int, Json]:
    """The HTTP status and the body that report `error`."""
    report = report_of(error)
    return report.status, error_json(*report)


def _last_events(report: ErrorReport) -> str:
    return f"data: {to_json(error_json(*report))}\n\n{DONE}"


ERROR_FORMAT = ErrorFormat(lambda report: error_json(*report), _last_events, ErrorResponse)
