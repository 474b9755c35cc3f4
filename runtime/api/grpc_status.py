"""Errors to status codes and back. The client imports this too, so it must load no torch."""

import logging

import grpc

from vattn.runtime.errors import (
    AuthenticationError,
    DeadlineExceededError,
    EngineError,
    InvalidRequestError,
    UnavailableError,
    VattnError,
)

log = logging.getLogger(__name__)

MAX_DETAILS = 500  # characters. Escaped, each may take 12 bytes of a trailer that clients limit to 8 KiB.
CODES: dict[type[VattnError], grpc.StatusCode] = {  # a class comes before its base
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
