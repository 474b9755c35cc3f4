"""HTTP and gRPC for one engine, on one asyncio loop."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import uvicorn
import uvloop

from vattn.runtime.api.gate import Gate
from vattn.runtime.api.grpc_server import start_grpc
from vattn.runtime.api.http_app import build_app
from vattn.runtime.api.http_service import LocalService
from vattn.runtime.api.listening import check_api_key, hold_port, read_tls
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import EngineError
from vattn.runtime.frontend import Frontend

log = logging.getLogger(__name__)

GRACE_SECONDS = 30  # for running requests, after SIGTERM or Ctrl-C
KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep a connection, so that it is they who close it
POLL_SECONDS = 0.1


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return contextlib.nullcontext()  # they are for gRPC too


class Server:
    """Making one takes the ports and checks the key and the certificate, which needs no engine yet."""

    def __init__(
        self, host: str, port: int, grpc_port: int, api_key: str | None, keyfile: Path | None, certfile: Path | None
    ) -> None:
        check_api_key(api_key)
        self._host, self._api_key, self._keyfile, self._certfile = host, api_key, keyfile, certfile
        self._tls = read_tls(keyfile, certfile)
        self._http_socket = hold_port(host, port, "--port")
        self._grpc_socket = hold_port(host, grpc_port, "--grpc-port")

    def run(self, frontend: Frontend, model_names: Sequence[str], limits: ServerLimits) -> None:
        """Serve until a signal comes. Raises EngineError if the engine fails first."""
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 is less than a batch
        gc.freeze()  # a full collection would walk all of torch and transformers, while every stream waits
        uvloop.run(self._serve(frontend, model_names, Gate(limits, frontend.engine.limits.max_num_seqs)))
        if frontend.engine.error:
            raise EngineError(str(frontend.engine.error))

    async def _serve(self, frontend: Frontend, model_names: Sequence[str], gate: Gate) -> None:
        stopping = asyncio.Event()
        http = _Uvicorn(self._http_config(frontend, model_names, gate))

        def stop() -> None:
            if stopping.is_set():  # a second signal does not wait for the running requests
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
            stopping.set()

        for each in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(each, stop)

        with self._grpc_socket:  # gRPC binds for itself
            grpc_port = self._grpc_socket.getsockname()[1]
        grpc = await start_grpc(
            frontend,
            gate,
            host=self._host,
            port=grpc_port,
            model_names=model_names,
            api_key=self._api_key,
            tls=self._tls,
        )
        self._announce(model_names[0], self._http_socket.getsockname()[1], grpc.port)
        serving = asyncio.create_task(http.serve([self._http_socket]))
        while not (stopping.is_set() or frontend.engine.error or serving.done()):
            await asyncio.sleep(POLL_SECONDS)
        log.info("Stopping. Running requests have %d s to finish.", GRACE_SECONDS)
        gate.draining, deadline = True, time.monotonic() + GRACE_SECONDS
        # The ports stay open meanwhile, or a liveness probe would take the server for dead.
        while gate.calls and time.monotonic() < deadline and not (frontend.engine.error or serving.done()):
            await asyncio.sleep(POLL_SECONDS)
        http.config.timeout_graceful_shutdown = left = max(round(deadline - time.monotonic()), 0)
        http.should_exit = True
        await asyncio.gather(serving, grpc.stop(left))

    def _http_config(self, frontend: Frontend, model_names: Sequence[str], gate: Gate) -> uvicorn.Config:
        return uvicorn.Config(
            build_app(LocalService(frontend, model_names, gate), model_names[0], self._api_key, gate.limits),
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

    def _announce(self, model_name: str, port: int, grpc_port: int) -> None:
        host, scheme = f"[{self._host}]" if ":" in self._host else self._host, "https" if self._tls else "http"
        log.info("Serving %s at %s://%s:%d, and gRPC at %s:%d.", model_name, scheme, host, port, host, grpc_port)
