"""The commands that are no steps: sleep, wake-up and weight updates. They wait until the engine has nothing to run."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from vattn.protos.worker_pb2 import Command
from vattn.runtime.engine.weight_state import WeightState
from vattn.runtime.errors import EngineError
from vattn.runtime.executors.base import Executor, WorkersLostError
from vattn.runtime.scheduling.stats import Stats


class WorkerCommands:
    """Only the engine's thread calls it."""

    def __init__(self, executor: Executor, ranks: int, weights: WeightState, stats: Stats) -> None:
        self._executor, self._ranks, self._weights, self._stats = executor, ranks, weights, stats
        self._queue: deque[tuple[Command | None, Future[None]]] = deque()
        self.has_weights, stats.weight_bytes = True, executor.info.weight_bytes

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def futures(self) -> list[Future[None]]:
        return [done for _, done in self._queue]

    def add(self, command: Command | None, done: Future[None]) -> None:
        """With no command, `done` only tells when the engine has become idle."""
        self._queue.append((command, done))

    def run_next(self) -> None:
        """Nothing may be in flight. If the workers are lost, their successors run the command, but not an update."""
        if not (command := self._queue[0][0]):
            return self._answer()
        try:
            self._executor.send(command)
            error = self._executor.receive().control.error
        except WorkersLostError as loss:
            if command.HasField("update"):
                self._answer(str(loss))
            raise
        if not error:
            self.has_weights = not command.HasField("sleep")
            if command.sleep.keep_weights:
                self._stats.host_weight_bytes = self._stats.weight_bytes * self._ranks
            elif not self.has_weights:
                self._weights.lose("A sleep at level 2 has dropped the updated weights")
                self._stats.host_weight_bytes = 0
        return self._answer(error)

    def run_without_workers(self, start_workers: Callable[[], None]) -> bool:
        """For a sleeping engine that has lost them. True if the command needed new ones, and can now be run."""
        command = self._queue[0][0]
        if not command or command.HasField("sleep"):
            self.has_weights &= not command
            self._answer()
            return False
        try:
            start_workers()
        except Exception as problem:
            self._answer(str(problem) or type(problem).__name__)
            return False
        return True

    def _answer(self, error: str = "") -> None:
        done = self._queue.popleft()[1]
        if error:
            done.set_exception(EngineError(error))
        else:
            done.set_result(None)
