"""Errors as OpenAI's API reports them."""

from typing import Any

from vattn.runtime.errors import (
    AuthenticationError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    RequestFailedError,
    TooLargeError,
    UnknownModelError,
    VattnError,
    error_code,
)

Json = dict[str, Any]
STATUSES: dict[type[VattnError], int] = {  # A class comes before its base class.
    UnknownModelError: 404,
    TooLargeError: 413,
    OverloadedError: 429,
    InvalidRequestError: 400,
    AuthenticationError: 401,
    RequestFailedError: 500,
    EngineError: 503,
}


def error_json(status: int, message: str, code: str | None = None) -> Json:
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_body(error: BaseException) -> tuple[int, Json]:
    """The HTTP status and the body that report `error`."""
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return status, error_json(status, str(error), error_code(error))
    return 500, error_json(500, f"The server failed with {type(error).__name__}; its log has the details.")
