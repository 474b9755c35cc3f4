"""Errors to status codes and back. The client imports this too, so it must load no torch."""

import logging

import grpc

from vattn.runtime.errors import (
    AuthenticationError,
    ConfigError,
    DeadlineExceededError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    TooLargeError,
    UnavailableError,
    VattnError,
)

log = logging.getLogger(__name__)

MAX_DETAILS = 500  # characters. Escaped, each may take 12 bytes of a trailer that clients limit to 8 KiB.
CODES: dict[type[VattnError], grpc.StatusCode] = {  # a class comes before its base
    TooLargeError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    EngineError: grpc.StatusCode.INTERNAL,
}


def status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    """The code and the details that a caller is to see."""
    for kind, code in CODES.items():
        if isinstance(error, kind):
            return code, str(error).encode(errors="backslashreplace").decode()[:MAX_DETAILS]
    log.error("A gRPC call failed.", exc_info=error)
    return grpc.StatusCode.INTERNAL, f"The server failed with {type(error).__name__}. Its log has the details."


def error_of(code: grpc.StatusCode, details: str, address: str) -> VattnError:
    """What a client is to raise. Some codes come only from gRPC itself, or from Ray Serve's proxy."""
    match code:
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details or "--max-body-size" in details:
            return TooLargeError(f"The request is too large; send fewer prompts, or raise --max-body-size. {details}")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return OverloadedError(f"The server at {address} is overloaded: {details}")
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return UnavailableError(f"The server at {address} is unavailable: {details}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceededError(f"The call to {address} ran out of time; see timeout=. {details}")
        case grpc.StatusCode.NOT_FOUND:
            return ConfigError(f"Pass the name of a Serve application at {address} as application=. {details}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return ConfigError(f"The server at {address} is not vattn's, or is too old for this call: {details}")
    return next((kind for kind in CODES if CODES[kind] == code), EngineError)(details)
