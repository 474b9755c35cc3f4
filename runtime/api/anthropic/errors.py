"""Errors in the shape that Anthropic's API gives them."""

from vattn.runtime.api.anthropic.response_schemas import MessagesErrorResponse
from vattn.runtime.api.calls.adapter import ErrorFormat
from vattn.runtime.api.calls.json_parts import Json, to_json
from vattn.runtime.api.common.error_reports import ErrorReport
from vattn.runtime.errors import ContextLengthError

TYPES_BY_STATUS = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def _error_json(report: ErrorReport) -> Json:
    message = report.message.encode(errors="backslashreplace").decode()  # It may quote a lone surrogate.
    if report.code == ContextLengthError.code:
        # Anthropic's errors have no code, so agents look for these words to learn that they must shorten the history.
        message = f"prompt is too long: {message}"
    kind = TYPES_BY_STATUS.get(report.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _last_event(report: ErrorReport) -> str:
    return f"event: error\ndata: {to_json(_error_json(report))}\n\n"


ERROR_FORMAT = ErrorFormat(_error_json, _last_event, MessagesErrorResponse)
