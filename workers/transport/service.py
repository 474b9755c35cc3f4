"""Serves a worker to its driver: one gRPC stream, commands in and results out, which it may relay to other ranks."""

import contextlib
import hmac
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from vattn.kvmem.serial import SerialThread
from vattn.protos import watch_pb2_grpc, worker_pb2_grpc
from vattn.protos.watch_pb2 import Failure, Progress, WatchRequest
from vattn.protos.worker_pb2 import Command, Result
from vattn.workers.transport.channels import SECRET_KEY, SERVER_OPTIONS, Loss
from vattn.workers.transport.fanout import Fanout, merge, peers_to_relay_to, subtrees
from vattn.workers.transport.launch_guard import LaunchGuard

log = logging.getLogger(__name__)

Launched = Callable[[], Result] | None  # what `Worker.launch` returns: a function that waits for the result


class StepServer:
    """It takes one stream and one watcher, from holders of the secret, and calls `launch` on `thread`."""

    def __init__(self, launch: Callable[[Command], Launched], thread: SerialThread, host: str, secret: str) -> None:
        self._launch, self._thread, self._secret = launch, thread, secret
        self._guard = LaunchGuard()
        self._num_results = 0
        self._errors: queue.SimpleQueue[str] = queue.SimpleQueue()  # for the watcher
        self._streamed, self._watched = threading.Lock(), threading.Lock()
        self._server = grpc.server(ThreadPoolExecutor(4), options=SERVER_OPTIONS)
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._server)
        watch_pb2_grpc.add_WatchServicer_to_server(self, self._server)
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{self._server.add_insecure_port(f'{host}:0')}"
        self._server.start()

    def Run(self, commands: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Result]:
        self._admit(context, self._streamed)
        peers = peers_to_relay_to(context)
        children = Fanout(subtrees(peers), self._secret) if peers else None
        if children and not context.add_callback(children.close):  # The call has ended already.
            children.close()
        for result in self._results(commands, children, context):
            if children:
                if isinstance(theirs := children.receive(), Loss):
                    theirs.report(context)  # which raises
                else:
                    merge(result, theirs)
            yield result

    def AwaitFailure(self, request: WatchRequest, context: grpc.ServicerContext) -> Failure:
        self._admit(context, self._watched)
        is_open = context.add_callback(lambda: self._errors.put(""))  # so that this thread ends with the call
        return Failure(error=self._errors.get() if is_open else "")

    def GetProgress(self, request: WatchRequest, context: grpc.ServicerContext) -> Progress:
        self._admit(context)
        return Progress(results=self._num_results)

    def stop(self) -> None:
        self._server.stop(None).wait()

    def _admit(self, context: grpc.ServicerContext, claim: "threading.Lock | None" = None) -> None:
        """End the call unless it has the secret, and is the first to take `claim`."""
        offered = dict(context.invocation_metadata()).get(SECRET_KEY, "")
        if not hmac.compare_digest(offered.encode(), self._secret.encode()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "This worker takes steps from its own driver only.")
        if claim and not claim.acquire(blocking=False):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "This worker has its driver.")

    def _results(
        self, commands: Iterator[Command], children: Fanout | None, context: grpc.ServicerContext
    ) -> Iterator[Result]:
        """This rank's own. Each command goes to the children before it is launched, so that they start it as early."""
        launched: queue.SimpleQueue[Future[Launched] | None] = queue.SimpleQueue()

        def read() -> None:  # so that the next step is queued on the device while this thread waits for the last
            with contextlib.suppress(grpc.RpcError):
                for command in commands:
                    if children:
                        children.send(command)
                    launched.put(self._thread.submit(self._guard, self._launch, command))
            launched.put(None)

        threading.Thread(target=read, name="vattn-steps", daemon=True).start()
        try:
            while future := launched.get():
                if pending := future.result():
                    result = pending()
                    self._num_results += 1
                    yield result
        except Exception as error:
            log.exception("The worker has failed.")
            self._errors.put(details := f"{type(error).__name__}: {error}"[:2000])
            context.abort(grpc.StatusCode.INTERNAL, details)
