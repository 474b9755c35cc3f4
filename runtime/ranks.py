"""Starts the processes of a group's ranks: as Ray actors, or as subprocesses of this one."""

import contextlib
import multiprocessing.connection
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, EngineError, VattnError
from vattn.runtime.startup import local_device
from vattn.workers.host import LOOPBACK, Seat

CHECK_SECONDS = 0.1  # while the ranks are waited for: how often `check` is called, which may raise to end the wait


class Ranks(Protocol):
    device: str
    seats: list[Seat]

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of `WorkerHost` on the first ranks at once. The first failure is raised as it comes."""


def start_failure(rank: int, error: BaseException) -> VattnError:
    kind = ConfigError if isinstance(error, ConfigError) else EngineError
    return kind(f"Rank {rank} failed to start: {error}")


class Subprocesses:
    def __init__(self, config: EngineConfig, cleanup: contextlib.ExitStack, check: Callable[[], None]) -> None:
        self._check = check
        count, each = config.tensor_parallel_size, config.ranks_per_gpu
        self.device = local_device(config)
        self.seats = [Seat(LOOPBACK, ranks_on_device=count)] * count
        if self.device != "cpu":
            first = torch.device(self.device).index or 0
            if first + count // each > torch.cuda.device_count():
                raise ConfigError(
                    f"The workers need {count // each} GPUs from cuda:{first} on, but this machine has "
                    f"{torch.cuda.device_count()}. Lower --tensor-parallel-size, or use --device cpu."
                )
            self.seats = [Seat(LOOPBACK, gpu=first + rank // each, ranks_on_device=each) for rank in range(count)]
        self._pipes = [cleanup.enter_context(_subprocess()) for _ in range(count)]

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        pipes = self._pipes[: len(arguments)]
        answers: dict[object, Any] = {}
        for pipe, each in zip(pipes, arguments, strict=True):
            with contextlib.suppress(OSError):  # reading tells of its death
                pipe.send((method, each))
        while waiting := [pipe for pipe in pipes if pipe not in answers]:
            while not (readable := multiprocessing.connection.wait(waiting, CHECK_SECONDS)):
                self._check()
            pipe = next(pipe for pipe in waiting if pipe in readable)
            try:
                answers[pipe] = pipe.recv()
            except (EOFError, OSError):
                answers[pipe] = EOFError("its process died.")
            if isinstance(answers[pipe], BaseException):
                raise start_failure(pipes.index(pipe), answers[pipe]) from answers[pipe]
        return [answers[pipe] for pipe in pipes]


@contextlib.contextmanager
def _subprocess() -> Iterator[multiprocessing.connection.Connection]:
    """Not multiprocessing's, which would run the user's script again. Its own session keeps Ctrl-C from it."""
    ours, theirs = multiprocessing.Pipe()
    path = os.pathsep.join([*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])])
    # -P: or a file in the working directory could stand in for a library.
    command = [sys.executable, "-P", "-c", "from vattn.workers.host import main; main()", str(theirs.fileno())]
    with ours:
        with theirs:
            process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            yield ours
        finally:
            process.kill()
            process.wait()
