"""What a caller may catch."""

from vattn.workers.errors import ConfigError, VattnError

__all__ = ["ConfigError", "EngineError", "InvalidRequestError", "VattnError"]


class InvalidRequestError(VattnError, ValueError):
    """The request was refused before it ran. No other request is affected."""


class EngineError(VattnError, RuntimeError):
    """The engine has failed or is closed, so the request could not finish."""
