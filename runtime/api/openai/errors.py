"""Errors as OpenAI's API reports them."""

from typing import Any

from vattn.runtime.errors import (
    NOT_FOLLOWED,
    AuthenticationError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    TooLargeError,
    VattnError,
)

Json = dict[str, Any]


class UnknownModelError(InvalidRequestError):
    """The request names a model that is not served."""


class ChoiceFailedError(VattnError):
    """A choice ended with the finish_reason "error". Its stop_reason is the message."""


def error_json(status: int, message: str, code: str | None = None) -> Json:
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_body(error: BaseException) -> tuple[int, Json]:
    """The HTTP status and the body that report `error`."""
    if isinstance(error, UnknownModelError):
        return 404, error_json(404, str(error), "model_not_found")
    if isinstance(error, TooLargeError):
        return 413, error_json(413, str(error), "request_too_large")
    if isinstance(error, OverloadedError):
        return 429, error_json(429, str(error), "queue_full")
    if isinstance(error, InvalidRequestError):
        too_long = "maximum context length" in str(error)
        return 400, error_json(400, str(error), "context_length_exceeded" if too_long else None)
    if isinstance(error, AuthenticationError):
        return 401, error_json(401, str(error), "invalid_api_key")
    if isinstance(error, ChoiceFailedError):
        status = 400 if str(error).startswith(NOT_FOLLOWED) else 500  # the first is the request's own doing
        return status, error_json(status, str(error))
    if isinstance(error, EngineError):
        return 503, error_json(503, str(error))
    return 500, error_json(500, f"The server failed with {type(error).__name__}; its log has the details.")
