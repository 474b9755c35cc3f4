"""The server of `vattn serve`: HTTP and gRPC for one model, or for several.

They share an event loop on a thread of its own, so that they answer health checks while the model loads.
"""

import asyncio
import contextlib
import ipaddress
import logging
import math
import os
import resource
import signal
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import uvicorn
import uvloop

from vattn.runtime.api.common.auth import ApiKeys
from vattn.runtime.api.common.directory import ModelDirectory, ModelNames, names_by_model
from vattn.runtime.api.common.garbage_collection import shorten_collections
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.listening import drop_stalled_readers, hold_grpc_port, hold_port, read_tls
from vattn.runtime.api.grpc.server import start_grpc
from vattn.runtime.api.http.app import build_app
from vattn.runtime.api.http.service import LocalService
from vattn.runtime.api.updates.routes import update_routes
from vattn.runtime.config import HttpSettings, ServerLimits, UpdateSettings
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.multimodel.model_set import ModelSet

log = logging.getLogger(__name__)

FINAL_ERRORS_SECONDS = 2  # At exit, the time to send errors to the calls that did not finish.
KEEP_ALIVE_SECONDS = 75  # Longer than clients and load balancers keep an idle connection, so that they close it first.
POLL_SECONDS = 0.1
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def _stop_loading(*_: object) -> None:
    """Exit without raising, since an import can swallow an exception or keep its lock. The workers exit with us."""
    try:
        log.info("Stopped while loading.")
    finally:
        os._exit(0)


class Server:
    """The constructor takes the ports and checks the certificate, before there is an engine."""

    def __init__(
        self,
        host: str,
        port: int,
        grpc_port: int | None,
        api_keys: ApiKeys,
        keyfile: Path | None,
        certfile: Path | None,
        http: HttpSettings,
        updates: UpdateSettings | None = None,
    ) -> None:
        self._host, self._api_keys, self._keyfile, self._certfile = host, api_keys, keyfile, certfile
        self._http_settings, self._updates = http, updates or UpdateSettings()
        self._tls = read_tls(keyfile, certfile)
        self._http_socket = hold_port(host, port, "--port")
        self._grpc_socket = hold_grpc_port(host, grpc_port)
        self._port, self._grpc_port = (each.getsockname()[1] for each in (self._http_socket, self._grpc_socket))
        self._listening: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._deadline: float | None = None  # When running requests must have finished, once a signal has come.

    def run(self, load: Callable[[], Frontend | ModelSet], model_names: ModelNames, limits: ServerLimits) -> None:
        """Load the models, and serve until a signal comes. Raises EngineError if all their engines fail first."""
        max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # The usual 1,024 is too few connections.
        gate, name = Gate(limits), ", ".join(names[0] for names in names_by_model(model_names))
        for each in STOP_SIGNALS:
            signal.signal(each, _stop_loading)
        with contextlib.ExitStack() as stack:
            thread = stack.enter_context(ThreadPoolExecutor(1, "vattn-server"))
            serving = thread.submit(uvloop.run, self._serve(model_names, gate))
            stack.callback(self._ended.set_result, None)
            wait([self._listening, serving], return_when=FIRST_COMPLETED)
            if not serving.done():
                log.info("Loading %s. Ports %d and %d answer health checks.", name, self._port, self._grpc_port)
                loaded = load()
                stack.callback(loaded.close)
                self._serve_until_stopped(loaded, gate, serving, name)
        serving.result()

    def _serve_until_stopped(
        self, loaded: Frontend | ModelSet, gate: Gate, serving: Future[None], model_name: str
    ) -> None:
        def stop(*_: object) -> None:
            if self._deadline is not None:  # a second signal does not wait for the running requests
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
            gate.draining, self._deadline = True, time.monotonic() + gate.limits.shutdown_timeout

        def wait_until(condition: Callable[[], object]) -> None:
            while not wait([serving], POLL_SECONDS).done and not (gate.models.error or condition()):
                pass
            if error := gate.models.error:
                raise error

        for each in STOP_SIGNALS:
            signal.signal(each, stop)
        shorten_collections()
        gate.open(loaded)
        if isinstance(loaded, Frontend):
            log.info("Ready in %.1f s. %s", time.time() - psutil.Process().create_time(), loaded.start_report)
        self._announce(model_name)
        wait_until(lambda: gate.draining)
        log.info("Stopping. Running requests have %g s to finish.", gate.limits.shutdown_timeout)
        # The ports stay open meanwhile, or a liveness probe would take the server for dead.
        wait_until(lambda: not gate.calls or self._seconds_left() <= 0)
        if gate.calls:
            log.warning("Calls that did not finish in time: %d. See --shutdown-timeout.", gate.calls)

    def _seconds_left(self) -> float:
        return (self._deadline or 0) - time.monotonic()

    async def _serve(self, model_names: ModelNames, gate: Gate) -> None:
        http = uvicorn.Server(self._http_config(model_names, gate))
        drop_stalled_readers(self._http_socket, gate.limits.send_timeout)
        self._grpc_socket.close()  # gRPC binds for itself
        grpc = await start_grpc(
            gate, host=self._host, port=self._grpc_port, model_names=model_names, api_keys=self._api_keys, tls=self._tls
        )
        serving = asyncio.create_task(http.serve([self._http_socket]))
        self._listening.set_result(None)
        await asyncio.wait([serving, asyncio.wrap_future(self._ended)], return_when=asyncio.FIRST_COMPLETED)
        http.config.timeout_graceful_shutdown = left = math.ceil(max(self._seconds_left(), FINAL_ERRORS_SECONDS))
        http.should_exit = True
        await asyncio.gather(serving, grpc.stop(left))

    def _http_config(self, model_names: ModelNames, gate: Gate) -> uvicorn.Config:
        service, first_name = LocalService(model_names, gate), names_by_model(model_names)[0][0]
        updates = update_routes(self._updates, ModelDirectory(model_names, lambda: gate.models.frontends))
        if updates and not self._api_keys:
            log.warning("Anyone who can connect can change this server's adapters or weights. See --api-key.")
        return uvicorn.Config(
            build_app(service, first_name, self._api_keys, gate.limits, self._http_settings, update_routes=updates),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            backlog=4096,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ssl_keyfile=self._keyfile,
            ssl_certfile=self._certfile,
        )

    def _announce(self, model_name: str) -> None:
        host, scheme = f"[{self._host}]" if ":" in self._host else self._host, "https" if self._tls else "http"
        url = f"{scheme}://{host}:{self._port}"
        log.info("Serving %s at %s, and gRPC at %s:%d.", model_name, url, host, self._grpc_port)
        if ipaddress.ip_address(self._http_socket.getsockname()[0]).is_loopback:
            log.info("Only this machine can connect. Other machines need --host 0.0.0.0.")
