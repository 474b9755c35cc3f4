"""Which HTTP status and code report an error. Each protocol puts these in a body of its own shape."""

from typing import NamedTuple

from vattn.runtime import errors

STATUSES: dict[type[errors.VattnError], int] = {  # A class comes before its base class.
    errors.UnknownModelError: 404,
    errors.TooLargeError: 413,
    errors.OverloadedError: 429,
    errors.InvalidRequestError: 400,
    errors.AuthenticationError: 401,
    errors.RequestFailedError: 500,
    errors.EngineError: 503,
}


class ErrorReport(NamedTuple):
    status: int
    message: str
    code: str | None = None


def report_of(error: BaseException) -> ErrorReport:
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return ErrorReport(status, str(error), errors.error_code(error))
    return ErrorReport(500, f"The server failed with {type(error).__name__}; its log has the details.")
