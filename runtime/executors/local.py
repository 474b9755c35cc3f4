"""The executor for one worker in the driver's own process."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

from vattn.kvmem.errors import MappingError
from vattn.kvmem.serial import SerialThread, call_now
from vattn.protos.worker_pb2 import Command, Result
from vattn.runtime.executors.base import CHECK_SECONDS, WorkersLostError
from vattn.workers.execution.worker import PendingResult, Worker
from vattn.workers.shard import Shard
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.worker import open_worker
from vattn.workers.transport.launch_guard import LaunchGuard


class LocalExecutor:
    """The worker has a thread of its own, so that the engine reads one step's result while the next is launched.

    A step that replays a CUDA graph is launched in less time than two threads take to wake each other and to pass the
    GIL back and forth. So during a run of such steps, the engine's loop moves to the worker's thread.

    The worker is replaced only after a failed memory call. Any other error may have left the device unusable.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self._launched: deque[Future[PendingResult | None]] = deque()
        self._worker: Worker | None = None
        self._last_was_quick = False
        self._launches_at_once = False  # `send` is called on the worker's thread, and nothing is queued there
        self.start(lambda: None)

    def start(self, check: Callable[[], None]) -> None:
        self._thread, self._guard = SerialThread("vattn-worker"), LaunchGuard()
        loading = self._thread.submit(open_worker, self.config, Shard())
        try:
            while not wait([loading], CHECK_SECONDS).done:
                check()
            self._worker = loading.result()
        except BaseException:  # after Ctrl-C the worker may still be loading
            self._thread.submit(lambda: loading.result().close())
            self._thread.stop(wait=loading.done())  # Until it ends, the thread holds the error and so the worker.
            raise
        self.info = self._worker.info

    def send(self, command: Command) -> None:
        assert self._worker
        self._last_was_quick = self._worker.is_quick(command)
        self._launches_at_once &= self._last_was_quick
        run = call_now if self._launches_at_once else self._thread.submit
        self._launched.append(run(self._guard, self._worker.launch, command))

    def receive(self) -> Result:
        try:
            while not (pending := self._launched.popleft().result()):
                pass
            return pending()
        except MappingError as error:
            problem = f"A memory call failed: {error}"
        raise WorkersLostError(problem)  # outside the handler, whose traceback would keep the worker's tensors alive

    def repeat_while_quick(self, turn: Callable[[], bool]) -> None:
        def repeat() -> None:
            self._launches_at_once = True
            try:
                while self._launches_at_once and turn():
                    pass
            finally:
                self._launches_at_once = False

        if self._last_was_quick:
            self._thread.submit(repeat).result()

    def is_on_worker_thread(self) -> bool:
        return self._thread.is_current()

    def stop(self) -> None:
        if self._worker:
            self._launched.clear()
            closed, self._worker = self._thread.submit(self._worker.close), None
            self._thread.stop()
            closed.result()

    def close(self) -> None:
        self.stop()
