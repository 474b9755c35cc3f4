"""What `Client` and `AsyncClient` share: where the server is, and when a call may be tried again."""

import math
import random
import time
from os import PathLike
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from vattn.runtime.api.grpc.status import error_of
from vattn.runtime.errors import ConfigError, EngineError, UnavailableError, VattnError
from vattn.runtime.sampling_params import brief

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 4.0
OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,  # a new client does not inherit another's wait to reconnect
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Finds a server that has vanished. By default, servers hang up on a client that pings within five minutes.
    "grpc.keepalive_time_ms": 310_000,
    "grpc.http2.max_pings_without_data": 0,
}


class BaseClient:
    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        model: str | None = None,
        api_key: str | None = None,
        tls: bool | str | PathLike[str] = False,
        application: str | None = None,
        timeout: float | None = None,
        retries: int = 3,
    ) -> None:
        """It connects at the first call.

        `model` picks one of the server's models or LoRA adapters, by default its first model.
        `tls` is True to trust the usual authorities, or the PEM file of those to trust. `application` picks one of
        several under Ray Serve. `timeout` is in seconds, for a whole call with its retries.
        """
        if not isinstance(address, str) or not address or address.startswith(("http://", "https://")):
            raise ConfigError(f"The address must be HOST:PORT, with the server's gRPC port, not {brief(address)}.")
        for name, value in (("api_key", api_key), ("application", application)):
            if value is not None and not (isinstance(value, str) and value.isascii() and value.isprintable()):
                raise ConfigError(f"{name} must be printable ASCII text, with no line break.")
        if model is not None and not (isinstance(model, str) and model and model.isprintable()):
            raise ConfigError(f"model must be None, or the name of one of the server's models, not {brief(model)}.")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 1e7):
            raise ConfigError(f"timeout must be None, or seconds above 0 and at most 1e7, not {brief(timeout)}.")
        if not isinstance(retries, int) or retries < 0:
            raise ConfigError(f"retries must be a whole number of at least 0, not {brief(retries)}.")
        self._address, self._model, self._timeout, self._retries = address, model, timeout, retries
        metadata = {"authorization": api_key and f"Bearer {api_key}", "application": application}
        self._metadata = tuple((key, value) for key, value in metadata.items() if value)
        self._credentials = grpc.ssl_channel_credentials(_authorities(tls)) if tls else None
        self._closed = False

    def _connect(self, api: Any) -> Any:
        """A channel of `api`, which is grpc or grpc.aio."""
        if self._credentials:
            return api.secure_channel(self._address, self._credentials, [*OPTIONS.items()])
        return api.insecure_channel(self._address, [*OPTIONS.items()])

    def _with_model(self, request: Any) -> Any:
        """Without a model the field stays unset, so that an older server accepts the request."""
        if self._model and "model" in request.DESCRIPTOR.fields_by_name:
            request.model = self._model
        return request

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("The client is closed.") from None

    def _deadline(self) -> float:
        return time.monotonic() + (self._timeout or math.inf)

    def _call_options(self, deadline: float) -> dict[str, Any]:
        self._check_open()
        return {"metadata": self._metadata, "timeout": self._timeout and deadline - time.monotonic()}

    def _error(self, failure: grpc.RpcError, request: Message) -> VattnError:
        self._check_open()
        return error_of(failure.code(), failure.details() or "", self._address, request.ByteSize())

    def _pause_or_raise(self, failure: grpc.RpcError, request: Message, retried: int, deadline: float) -> float:
        """Return the seconds until the next try. The call must have had no response, so that nothing has started."""
        error = self._error(failure, request)
        pause = min(FIRST_PAUSE_SECONDS * 2.0 ** min(retried, 10), LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.8, 1.2)
        if not isinstance(error, UnavailableError) or retried >= self._retries or time.monotonic() + pause > deadline:
            raise error from None
        return pause


_jitter = random.SystemRandom()  # leaves the program's own seeded draws alone


def _authorities(tls: bool | str | PathLike[str]) -> bytes | None:
    if isinstance(tls, bool):
        return None
    try:
        pem = Path(tls).expanduser().read_bytes()
    except (OSError, TypeError) as error:
        raise ConfigError(f"tls must be True, or a file of certificates to trust: {error}") from None
    if b"-----BEGIN CERTIFICATE-----" not in pem:
        raise ConfigError(f"{tls} holds no certificate in PEM form.")
    return pem
