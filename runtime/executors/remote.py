"""The executor for workers in processes of their own. Once they have started, the driver reaches them by gRPC alone."""

import contextlib
import functools
import math
import operator
import secrets
import time
from collections.abc import Callable
from dataclasses import replace

from vattn.protos.worker_pb2 import Command, Result
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, EngineError
from vattn.runtime.executors.base import WorkersLostError
from vattn.runtime.executors.keepers import Keepers
from vattn.runtime.executors.ranks import RankProcesses, Subprocesses
from vattn.runtime.executors.settings import worker_config
from vattn.runtime.executors.spawning import Spawner
from vattn.runtime.executors.streams import StepStreams
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.worker_config import WorkerInfo

STEP_SECONDS = {"cpu": 600.0, "cuda": 60.0}
LOAD_SECONDS = 3600.0  # the first load may include a download
RELOAD_SECONDS, RELOAD_FACTOR = 600.0, 3  # a later one may take this long, or this many times as long as the first


class RemoteExecutor:
    info: WorkerInfo

    def __init__(
        self,
        config: EngineConfig,
        model: ModelConfig,
        replica: int = 0,
        check: Callable[[], None] = lambda: None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """It calls `meanwhile` whenever it waits for the ranks to load, and once they have."""
        self._engine_config, self._model, self._replica = config, model, replica
        self._controlling = self._has_started = False
        self._load_limit = config.load_timeout or LOAD_SECONDS
        self._keepers = Keepers() if config.keep_memory_on_restart else None
        self._spawner = Spawner()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._spawner.close)
            if self._keepers:
                on_failure.callback(self._keepers.close)
            seconds = self._start(check, meanwhile)
            self._connection = on_failure.pop_all()
        self._load_limit = config.load_timeout or max(RELOAD_SECONDS, RELOAD_FACTOR * seconds)
        self._engine_config = replace(config, device=self.config.device)  # "auto" must not move it to a CPU later
        if config.executor_backend != "mp":
            from vattn.runtime.executors import ray_cluster

            self._connection.enter_context(ray_cluster.connect())  # so that a local Ray outlasts `stop`

    def start(self, check: Callable[[], None]) -> None:
        if self._engine_config.executor_backend != "mp":
            import ray

            if not ray.is_initialized():  # connecting would start a new local Ray
                raise EngineError("Ray has been shut down.")
        self._start(check)

    def send(self, command: Command) -> None:
        self._controlling = command.WhichOneof("kind") not in ("step", "masks")  # It may move all the weights.
        self._streams.send(command)

    def receive(self) -> Result:
        try:
            if self._controlling:
                return self._streams.receive(self._load_limit, "--load-timeout")
            return self._streams.receive(self._step_limit)
        except WorkersLostError as error:
            self._name_replica(error)
            raise

    def stop(self) -> None:
        self._cleanup.close()

    def close(self) -> None:
        with self._connection:
            self.stop()

    def _name_replica(self, error: EngineError) -> None:
        if self._engine_config.data_parallel_size > 1:
            error.args = (f"Replica {self._replica}: {error}",)

    def _start(self, check: Callable[[], None], meanwhile: Callable[[], object] = lambda: None) -> float:
        try:
            return self._start_ranks(check, meanwhile)
        except EngineError as error:
            self._name_replica(error)
            raise

    def _start_ranks(self, check: Callable[[], None], meanwhile: Callable[[], object]) -> float:
        """Start the workers. Returns the seconds that they took to load, not counting the wait for GPUs."""
        config, placed_at = self._engine_config, math.inf

        def check_time() -> None:
            check()
            if time.monotonic() - placed_at > self._load_limit:
                raise EngineError(f"The workers did not load in {self._load_limit:.0f} s; see --load-timeout.")
            if placed_at < math.inf:  # Before that, its time would count against --placement-timeout.
                meanwhile()

        with contextlib.ExitStack() as cleanup:
            if config.executor_backend == "mp":
                ranks: RankProcesses = Subprocesses(config, cleanup, check_time, self._replica, self._spawner)
            else:
                from vattn.runtime.executors.ray_ranks import RayRanks

                ranks = RayRanks(config, cleanup, check_time)
            placed_at = time.monotonic()
            self.config = worker_config(config, self._model, ranks.device, is_replacement=self._has_started)
            placements, secret = ranks.placements, secrets.token_hex(32)
            placements = self._keepers.assign(placements) if self._keepers else placements
            rendezvous = ranks.call("open_rendezvous", [(placements[0].host,)])[0] if len(placements) > 1 else None
            started = ranks.call(
                "start", [(self.config, rank, placements, rendezvous, secret) for rank in range(len(placements))]
            )
            meanwhile()
            info = _common_limits([info for info, _ in started])
            # A replacement has yet to capture most of its graphs, so it overestimates the room for its cache.
            self.info = replace(info, ceiling=min(info.ceiling, self.info.ceiling)) if self._has_started else info
            self._step_limit = config.step_timeout or STEP_SECONDS[ranks.device.partition(":")[0]]
            self.addresses = [address for _, address in started]
            self._streams = StepStreams(self.addresses, secret)
            cleanup.callback(self._streams.close)
            if self._keepers and config.executor_backend == "mp":  # Imports would be most of a successor's start.
                self._spawner.keep_standbys(len(placements))
            self._cleanup, self._has_started = cleanup.pop_all(), True
        return time.monotonic() - placed_at


def _common_limits(infos: list[WorkerInfo]) -> WorkerInfo:
    for rank, info in enumerate(infos):
        if info.geometry != infos[0].geometry:
            raise ConfigError(
                f"Ranks 0 and {rank} lay their caches out differently, so their nodes differ in GPUs or packages. "
                "Set --attention-backend and --page-size."
            )
    ceiling, mappings = min(info.ceiling for info in infos), min(info.max_mappings for info in infos)
    return replace(
        infos[0],
        ceiling=ceiling,
        max_mappings=mappings,
        host_blocks=min(info.host_blocks for info in infos),
        weight_bytes=max(info.weight_bytes for info in infos),
        weights=functools.reduce(operator.or_, (info.weights for info in infos)),
        is_successor=all(info.is_successor for info in infos),
    )
