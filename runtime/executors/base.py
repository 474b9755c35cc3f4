"""The executor: the workers of all ranks, as the engine's loop sees them."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from vattn.protos.worker_pb2 import Command, Result
from vattn.runtime.errors import EngineError
from vattn.workers.spec.worker_config import WorkerConfig, WorkerInfo

CHECK_SECONDS = 0.1  # how often `check` is called while workers start


class Executor(Protocol):
    config: WorkerConfig
    info: WorkerInfo  # the limits that hold for every rank

    def send(self, command: Command) -> None:
        """Send a command to every rank, without waiting. A step and the masks that follow it have one result."""

    def receive(self) -> Result:
        """Wait for the oldest result that has not been taken."""

    def close(self) -> None: ...


@runtime_checkable
class RestartableExecutor(Executor, Protocol):
    def stop(self) -> None:
        """End the workers, whatever state they are in."""

    def start(self, check: Callable[[], None]) -> None:
        """Start new workers, and update `info`. While it waits it calls `check`, which may raise to cancel it."""


@runtime_checkable
class InProcessExecutor(Executor, Protocol):
    def repeat_while_quick(self, turn: Callable[[], bool]) -> None:
        """If the last step that was sent is quick to launch, call `turn` again and again on the worker's thread.

        `turn` receives a result and then sends the next steps, which are launched without waking another thread. This
        returns once `turn` has returned False, or has sent a command that may take long to launch.
        """

    def is_on_worker_thread(self) -> bool:
        """Whether the caller runs on the worker's thread, and so must not wait for the engine's loop."""


class WorkersLostError(EngineError):
    """A worker has died, hung or failed. New workers may succeed where it did not."""


class WorkersDiedError(WorkersLostError):
    """A worker is gone, and none has reported a fault. So there is no reason to distrust what they have computed."""
