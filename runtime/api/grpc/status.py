"""Converts errors to gRPC statuses and back. The client imports this too, so it must load no torch."""

import logging

import grpc

from vattn.runtime.errors import (
    AuthenticationError,
    ConfigError,
    ContextLengthError,
    DeadlineExceededError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    TooLargeError,
    UnavailableError,
    UnknownModelError,
    VattnError,
    error_code,
)

log = logging.getLogger(__name__)

MAX_DETAILS_CHARACTERS = 500  # Escaped, each may take 12 bytes of a trailer that clients limit to 8 KiB.
# An error's code follows its message in the details, because Ray Serve's proxy drops a failed call's metadata.
CODE_SEPARATOR = " code="
# gRPC itself refuses a message that is too large, and gives no code. The server lets it do so only above this size,
# which is also gRPC's default limit. So a smaller request that is refused with no code has met a proxy's full queue.
MIN_TRANSPORT_LIMIT = 4 * 2**20
STATUSES: dict[type[VattnError], grpc.StatusCode] = {  # A class comes before its base class.
    ContextLengthError: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownModelError: grpc.StatusCode.INVALID_ARGUMENT,
    TooLargeError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    EngineError: grpc.StatusCode.INTERNAL,
}


def status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    """The status and the details that the caller receives."""
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            details = str(error).encode(errors="backslashreplace").decode()[:MAX_DETAILS_CHARACTERS]
            return status, f"{details}{CODE_SEPARATOR}{code}" if (code := error_code(error)) else details
    log.error("A gRPC call failed.", exc_info=error)
    return grpc.StatusCode.INTERNAL, f"The server failed with {type(error).__name__}. Its log has the details."


def error_of(status: grpc.StatusCode, details: str, address: str, request_bytes: int) -> VattnError:
    """The error that a client raises. Some statuses come only from gRPC itself, or from Ray Serve's proxy."""
    message, _, code = details.rpartition(CODE_SEPARATOR)
    kind = next((kind for kind in STATUSES if STATUSES[kind] == status and getattr(kind, "code", None) == code), None)
    details = message if kind else details
    match status:
        case grpc.StatusCode.RESOURCE_EXHAUSTED if kind is TooLargeError or (
            kind is None and request_bytes > MIN_TRANSPORT_LIMIT
        ):
            return TooLargeError(f"The request is too large; send fewer prompts, or raise --max-body-size. {details}")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return OverloadedError(f"The server at {address} is overloaded: {details}")
        case grpc.StatusCode.INVALID_ARGUMENT:
            return (kind or InvalidRequestError)(details)
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return UnavailableError(f"The server at {address} is unavailable: {details}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceededError(f"The call to {address} ran out of time; see timeout=. {details}")
        case grpc.StatusCode.NOT_FOUND:
            return ConfigError(f"Pass the name of a Serve application at {address} as application=. {details}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return ConfigError(f"The server at {address} is not vattn's, or is too old for this call: {details}")
    return next((kind for kind in STATUSES if STATUSES[kind] == status), EngineError)(details)
