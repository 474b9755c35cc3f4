"""A trainer's calls, in their order: connect, and then any number of updates, each from its start to its finish."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from typing import ClassVar

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.validation import JsonObject, Model, RequestModel, Text, parse_json, validate
from vattn.runtime.api.updates.ipc import IpcTransport
from vattn.runtime.api.updates.nccl import NcclTransport
from vattn.runtime.api.updates.transport import Transport
from vattn.runtime.errors import InvalidRequestError, VattnError
from vattn.runtime.frontend.processor import Frontend

log = logging.getLogger(__name__)

TRANSPORTS: dict[str, Callable[[Frontend, Json, float], Transport]] = {"nccl": NcclTransport, "ipc": IpcTransport}


class InitBody(RequestModel):
    init_info: JsonObject


class UpdateBody(RequestModel):
    update_info: JsonObject


class FinishBody(RequestModel):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"baseline": ()}

    weight_version: Text | None = None


class VersionBody(RequestModel):
    new_version: Text


class TrainerSession:
    """Each public method takes a request's body, blocks, and returns the response.

    An update holds all new requests. So it is given up if a part of it fails, if the trainer is silent for `timeout`
    seconds, or if a trainer connects or disconnects.
    """

    def __init__(self, frontend: Callable[[], Frontend], backend: str, timeout: float) -> None:
        self.version = "default"
        self._frontend, self._backend, self._timeout = frontend, backend, timeout
        self._transport: Transport | None = None
        self._timer: threading.Timer | None = None  # There is one during an update.
        self._last_failure = ""
        self._lock = threading.Lock()  # The timer has a thread of its own.

    def connect(self, body: bytes) -> Json:
        info = _read(InitBody, body).init_info
        with self._lock:
            transport = TRANSPORTS[self._backend](self._frontend(), info, self._timeout)
            self._give_up("A trainer has connected anew.")
            self._transport = None
            transport.connect()
            self._transport = transport
        return {"message": "Weight transfer initialized"}

    def disconnect(self, body: bytes) -> Json:
        with self._lock:
            self._give_up("The trainer has disconnected.")
            transport, self._transport = self._transport, None
            if transport:
                transport.disconnect()
        return {"message": "Weight transfer shut down"}

    def start(self, body: bytes) -> Json:
        with self._lock:
            if not self._transport:
                raise InvalidRequestError("No trainer is connected. Call /init_weight_transfer_engine first.")
            self._transport.check_connected()
            self._frontend().weight_updates.start()
            self._last_failure = ""
            self._restart_timer()
        return {"message": "Weight update started"}

    def update(self, body: bytes) -> Json:
        with self._lock:
            transport = self._updating_transport()
            try:
                transport.receive(_read(UpdateBody, body).update_info)
            except Exception as error:  # Or a trainer that goes on would finish an update that lacks these tensors.
                self._give_up(str(error))
                raise
            self._restart_timer()
        return {"message": "Weights updated"}

    def finish(self, body: bytes) -> Json:
        version = _read(FinishBody, body or b"{}").weight_version
        with self._lock:
            if self._updating_transport().expects_more:
                self._give_up(cause := "The packed transfer lacks its last chunk.")
                raise InvalidRequestError(cause)
            self._stop_timer()
            self._frontend().weight_updates.finish()
            self.version = self.version if version is None else version
        return {"message": "Weight update finished"}

    def give_up(self, cause: str) -> None:
        """For a part of an update that was refused before it got here."""
        with self._lock:
            self._give_up(cause)

    def set_version(self, body: bytes) -> Json:
        self.version = _read(VersionBody, body).new_version
        return {"success": True, "new_version": self.version}

    def _updating_transport(self) -> Transport:
        if not (self._timer and self._transport):
            last = f" The last one was given up. {self._last_failure}" if self._last_failure else ""
            raise InvalidRequestError(f"No weight update is in progress. Call /start_weight_update first.{last}")
        return self._transport

    def _give_up(self, cause: str) -> None:
        if not (self._timer and self._transport):
            return
        self._stop_timer()
        self._last_failure = cause
        log.error("The weight update is given up. %s", cause)
        try:
            with contextlib.suppress(VattnError):  # Workers that are lost hold nothing of the trainer's.
                self._transport.abandon()
        finally:
            self._frontend().weight_updates.abandon()

    def _restart_timer(self) -> None:
        def expire() -> None:
            with self._lock:
                if self._timer is timer:
                    self._give_up(f"The trainer was silent for {timer.interval:g} s. See --weight-transfer-timeout.")

        self._stop_timer()
        self._timer = timer = threading.Timer(self._timeout, expire)
        timer.daemon = True
        timer.start()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def _read(model: type[Model], body: bytes) -> Model:
    return validate(model, parse_json(body))
