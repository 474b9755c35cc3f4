"""Serves a worker to its driver: one gRPC stream, commands in and results out."""

import hmac
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from vattn.kvmem.serial import SerialThread
from vattn.protos import worker_pb2_grpc
from vattn.protos.worker_pb2 import Command, Result

log = logging.getLogger(__name__)

SECRET_KEY = "vattn-secret"
OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    # A frozen process or a cut cable answers no pings, so each end notices within about 10 s.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]
Launched = Callable[[], Result] | None  # what `Worker.launch` returns: a function that waits for the result


class StepServer:
    """It takes one stream, from the holder of the secret, and calls `launch` on `thread`."""

    def __init__(self, launch: Callable[[Command], Launched], thread: SerialThread, host: str, secret: str) -> None:
        self._launch, self._thread, self._secret = launch, thread, secret
        self._failed = False
        self._claimed = threading.Lock()
        # Only the driver's end gives up on silence: a driver that was stopped with Ctrl-Z may come back.
        options = [option for option in OPTIONS if "keepalive" not in option[0] and "ping_timeout" not in option[0]]
        self._server = grpc.server(ThreadPoolExecutor(4), options=options)
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._server)
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{self._server.add_insecure_port(f'{host}:0')}"
        self._server.start()

    def Run(self, commands: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Result]:
        offered = dict(context.invocation_metadata()).get(SECRET_KEY, "")
        if not hmac.compare_digest(offered.encode(), self._secret.encode()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "This worker takes steps from its own driver only.")
        if not self._claimed.acquire(blocking=False):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "This worker has its driver.")
        launched: queue.SimpleQueue[Future[Launched] | None] = queue.SimpleQueue()

        def read() -> None:  # so that the next step is queued on the device while this thread waits for the last
            try:
                for command in commands:
                    launched.put(self._thread.submit(self._launch_unless_failed, command))
            except grpc.RpcError:
                pass
            launched.put(None)

        threading.Thread(target=read, name="vattn-steps", daemon=True).start()
        try:
            while future := launched.get():
                if pending := future.result():
                    yield pending()
        except Exception as error:
            log.exception("The worker has failed.")
            context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"[:2000])

    def stop(self) -> None:
        self._server.stop(None).wait()

    def _launch_unless_failed(self, command: Command) -> Launched:
        """After a failed step, the next one's collectives would pair with the wrong ones of the other ranks.

        Those ranks would then crash, and hide the cause.
        """
        if self._failed:
            raise RuntimeError("An earlier step has failed.")
        try:
            return self._launch(command)
        except BaseException:
            self._failed = True
            raise
