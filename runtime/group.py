"""The workers, as the engine's loop sees them."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, runtime_checkable

from vattn.kvmem.serial import SerialThread
from vattn.protos.worker_pb2 import Step, StepResult
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import EngineError
from vattn.runtime.startup import local_device, worker_config
from vattn.workers.config import WorkerConfig, WorkerInfo
from vattn.workers.models.config import ModelConfig
from vattn.workers.shard import Shard
from vattn.workers.worker import Worker


class WorkerGroup(Protocol):
    config: WorkerConfig
    info: WorkerInfo  # what holds for every rank

    def send(self, step: Step) -> None:
        """Returns at once. A step and the masks that follow it have one result."""

    def receive(self) -> StepResult:
        """Waits for the oldest step whose result has not been taken."""

    def close(self) -> None: ...


@runtime_checkable
class ReplaceableGroup(WorkerGroup, Protocol):
    def stop(self) -> None:
        """End the workers, whatever state they are in."""

    def start(self, check: Callable[[], None]) -> None:
        """Start others, which have their own `info`. While it waits it calls `check`, which may raise."""


class WorkersLostError(EngineError):
    """A worker's process has died, hung or failed."""


def start_group(config: EngineConfig, model: ModelConfig) -> WorkerGroup:
    if config.tensor_parallel_size == 1 and config.distributed_executor_backend in ("auto", "uni"):
        return LocalGroup(worker_config(config, model, local_device(config)))
    from vattn.runtime.remote_group import RemoteGroup

    return RemoteGroup(config, model)


class LocalGroup:
    """One worker in this process, on a thread of its own, so that results are read while the next step is queued."""

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self._thread = SerialThread("vattn-worker")
        self._launched: deque[Future[Callable[[], StepResult] | None]] = deque()
        loading = self._thread.submit(Worker, config, Shard())
        try:
            self._worker = loading.result()
        except BaseException:  # after Ctrl-C it may still be loading
            self._thread.submit(lambda: loading.result().close())
            self._thread.stop(wait=False)
            raise
        self.info = self._worker.info

    def send(self, step: Step) -> None:
        self._launched.append(self._thread.submit(self._worker.launch, step))

    def receive(self) -> StepResult:
        while not (outcome := self._launched.popleft().result()):
            pass
        return outcome()

    def close(self) -> None:
        self._launched.clear()
        closed = self._thread.submit(self._worker.close)
        self._thread.stop()
        closed.result()
