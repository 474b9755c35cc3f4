"""What a caller may catch."""

from vattn.workers.spec.errors import ConfigError, VattnError

__all__ = [
    "AuthenticationError",
    "ConfigError",
    "DeadlineExceededError",
    "EngineError",
    "InvalidRequestError",
    "OverloadedError",
    "TooLargeError",
    "UnavailableError",
    "VattnError",
]

NOT_FOLLOWED = "The schema or grammar could not be followed"  # how the stop_reason of such a request begins


class InvalidRequestError(VattnError, ValueError):
    """The request was refused before it ran. No other request is affected."""


class TooLargeError(InvalidRequestError):
    """The request has more bytes than the server takes."""


class EngineError(VattnError, RuntimeError):
    """The engine has failed or is closed, so the request could not finish."""


class UnavailableError(EngineError):
    """The server could not be reached, went away, or takes no requests now. A later try may succeed."""


class OverloadedError(UnavailableError):
    """The server's queue is full. Nothing ran, so the call may be sent again."""


class AuthenticationError(VattnError):
    """The server wants an API key, and the call had none or another."""


class DeadlineExceededError(VattnError, TimeoutError):
    """The call ran out of time, and the server has dropped its requests."""
