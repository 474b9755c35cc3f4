"""The errors that a caller may catch.

Code tells errors apart by their class, never by their message. A class's `code` is how a server names it to a client.
"""

from vattn.workers.spec.errors import ConfigError, VattnError

__all__ = [
    "AuthenticationError",
    "ConfigError",
    "ContextLengthError",
    "DeadlineExceededError",
    "EngineError",
    "InvalidRequestError",
    "OverloadedError",
    "RequestFailedError",
    "TooLargeError",
    "UnavailableError",
    "UnknownModelError",
    "VattnError",
    "error_code",
]


class InvalidRequestError(VattnError, ValueError):
    """The request asks for something that cannot be done. No other request is affected."""


class ContextLengthError(InvalidRequestError):
    """The prompt, with the output that it must leave room for, is longer than the model's context."""

    code = "context_length_exceeded"


class TooLargeError(InvalidRequestError):
    """The request has more bytes than the server accepts."""

    code = "request_too_large"


class UnknownModelError(InvalidRequestError):
    """The request names a model that the server does not have."""

    code = "model_not_found"


class RequestFailedError(VattnError):
    """One request failed while it ran, and would fail again. The engine and the other requests go on."""


class EngineError(VattnError, RuntimeError):
    """The engine has failed or is closed, so the request could not finish."""


class UnavailableError(EngineError):
    """The server could not be reached, went away, or takes no requests now. A later try may succeed."""


class OverloadedError(UnavailableError):
    """The server's queue is full. Nothing ran, so the call may be sent again."""

    code = "queue_full"


class AuthenticationError(VattnError):
    """The server requires an API key, and the call had none or a wrong one."""

    code = "invalid_api_key"


class DeadlineExceededError(VattnError, TimeoutError):
    """The call ran out of time, and the server has aborted its requests."""


def error_code(error: BaseException) -> str | None:
    """The code of one of vattn's errors, if its class has one."""
    return getattr(error, "code", None) if isinstance(error, VattnError) else None
