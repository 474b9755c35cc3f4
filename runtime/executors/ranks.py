"""The processes of the ranks: what the executor needs of them, and how they run as subprocesses of the driver."""

import contextlib
import multiprocessing.connection
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import psutil
import torch

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, EngineError, VattnError
from vattn.runtime.executors.base import CHECK_SECONDS
from vattn.runtime.executors.settings import advice_for_gpus, local_device
from vattn.runtime.executors.spawning import Spawner
from vattn.workers.transport.rank_process import LOOPBACK, Placement

FROZEN_SECONDS = 10.0  # as long as the step stream's pings allow, which begin only once a rank has loaded


class RankProcesses(Protocol):
    device: str
    placements: list[Placement]

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of `RankProcess` on the first ranks at once. The first failure is raised as it comes."""


def start_failure(rank: int, error: BaseException) -> VattnError:
    kind = type(error) if isinstance(error, ConfigError) else EngineError
    return kind(f"Rank {rank} failed to start: {error}")


class FreezeWatch:
    """Notices a rank on this node whose process is stopped while it loads.

    A rank that is merely silent may be downloading, so that is left to --load-timeout.
    """

    def __init__(self, processes: Mapping[int, psutil.Process]) -> None:
        self.processes = processes  # by rank
        self._checks = dict.fromkeys(processes, 0)  # how many checks in a row have found each stopped

    def check(self) -> None:
        """To be called every CHECK_SECONDS."""
        for rank, process in self.processes.items():
            with contextlib.suppress(psutil.Error):
                self._checks[rank] = self._checks[rank] + 1 if process.status() == psutil.STATUS_STOPPED else 0
            if self._checks[rank] * CHECK_SECONDS >= FROZEN_SECONDS:
                raise start_failure(rank, TimeoutError(f"its process has been stopped for {FROZEN_SECONDS:g} s."))


def local_placements(config: EngineConfig, device: str, replica: int) -> list[Placement]:
    """Where one replica's ranks run on this machine. The replicas take consecutive GPUs."""
    count, each = config.workers_per_engine, config.ranks_per_gpu
    if device == "cpu":
        return [Placement(LOOPBACK, ranks_on_device=config.num_workers)] * count
    first, needed, present = torch.device(device).index or 0, config.num_workers // each, torch.cuda.device_count()
    if first + needed > present:
        raise ConfigError(
            f"The workers need {needed} GPUs from cuda:{first} on, but this machine has {present}. "
            f"{advice_for_gpus(config, present - first)}, or use --device cpu."
        )
    workers = range(replica * count, (replica + 1) * count)
    return [Placement(LOOPBACK, gpu=first + worker // each, ranks_on_device=each) for worker in workers]


class Subprocesses:
    def __init__(
        self,
        config: EngineConfig,
        cleanup: contextlib.ExitStack,
        check: Callable[[], None],
        replica: int,
        spawner: Spawner,
    ) -> None:
        self._check = check
        self.device = local_device(config)
        self.placements = local_placements(config, self.device, replica)
        started = [spawner.take(cleanup) for _ in self.placements]
        self._pipes = [pipe for pipe, _ in started]
        self._watch = FreezeWatch({rank: process for rank, (_, process) in enumerate(started)})

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        pipes = self._pipes[: len(arguments)]
        answers: dict[object, Any] = {}
        for pipe, each in zip(pipes, arguments, strict=True):
            with contextlib.suppress(OSError):  # if it has died, the read below says so
                pipe.send((method, each))
        while waiting := [pipe for pipe in pipes if pipe not in answers]:
            while not (readable := multiprocessing.connection.wait(waiting, CHECK_SECONDS)):
                self._check()
                self._watch.check()
            pipe = next(pipe for pipe in waiting if pipe in readable)
            try:
                answers[pipe] = pipe.recv()
            except (EOFError, OSError):
                answers[pipe] = EOFError("its process died.")
            if isinstance(answers[pipe], BaseException):
                raise start_failure(pipes.index(pipe), answers[pipe]) from answers[pipe]
        return [answers[pipe] for pipe in pipes]
