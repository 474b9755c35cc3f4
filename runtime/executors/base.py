"""The workers, as the engine's loop sees them."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Protocol, runtime_checkable

from vattn.kvmem.backend import MappingError
from vattn.kvmem.serial import SerialThread
from vattn.protos.worker_pb2 import Step, StepResult
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import local_device, worker_config
from vattn.runtime.errors import EngineError
from vattn.workers.execution.worker import Worker
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.worker_config import WorkerConfig, WorkerInfo

CHECK_SECONDS = 0.1  # while workers start: how often `check` is called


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
    """A worker has died, hung or failed, and another might do better."""


def start_group(config: EngineConfig, model: ModelConfig) -> WorkerGroup:
    if config.tensor_parallel_size == 1 and config.distributed_executor_backend in ("auto", "uni"):
        return LocalGroup(worker_config(config, model, local_device(config)))
    from vattn.runtime.executors.remote import RemoteGroup

    return RemoteGroup(config, model)


class LocalGroup:
    """One worker in this process, on a thread of its own, so that results are read while the next step is queued.

    It is replaced only after a failed memory call. Any other error may have left the process's device unusable.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self._launched: deque[Future[Callable[[], StepResult] | None]] = deque()
        self._worker: Worker | None = None
        self.start(lambda: None)

    def start(self, check: Callable[[], None]) -> None:
        self._thread = SerialThread("vattn-worker")
        loading = self._thread.submit(Worker, self.config, Shard())
        try:
            while not wait([loading], CHECK_SECONDS).done:
                check()
            self._worker = loading.result()
        except BaseException:  # after Ctrl-C it may still be loading
            self._thread.submit(lambda: loading.result().close())
            self._thread.stop(wait=False)
            raise
        self.info = self._worker.info

    def send(self, step: Step) -> None:
        assert self._worker
        self._launched.append(self._thread.submit(self._worker.launch, step))

    def receive(self) -> StepResult:
        try:
            while not (outcome := self._launched.popleft().result()):
                pass
            return outcome()
        except MappingError as error:
            problem = f"A memory call failed: {error}"
        raise WorkersLostError(problem)  # with no traceback that would keep the worker's tensors

    def stop(self) -> None:
        if self._worker:
            self._launched.clear()
            closed, self._worker = self._thread.submit(self._worker.close), None
            self._thread.stop()
            closed.result()

    def close(self) -> None:
        self.stop()
