"""The ranks as Ray actors, one for each GPU of a placement group."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError
from vattn.runtime.executors import ray_cluster
from vattn.runtime.executors.base import CHECK_SECONDS
from vattn.runtime.executors.ranks import FreezeWatch, start_failure
from vattn.runtime.executors.spawning import DEATH_SECONDS
from vattn.workers.transport.actor import WorkerActor
from vattn.workers.transport.rank_process import LOOPBACK, Placement, picklable_error


class RayRanks:
    """The actors and their placement group belong to this process, so Ray removes them if it dies."""

    def __init__(
        self, config: EngineConfig, cleanup: contextlib.ExitStack, check: Callable[[], None] = lambda: None
    ) -> None:
        self._check = check
        if config.device.startswith("cuda:"):
            raise ConfigError("Ray chooses the GPUs, so use --device cuda; CUDA_VISIBLE_DEVICES limits its choice.")
        cleanup.enter_context(ray_cluster.connect())
        self.device = config.device if config.device != "auto" else ray_cluster.default_device()
        count, on_gpu = config.workers_per_engine, self.device != "cpu"
        each = config.ranks_per_gpu if on_gpu else 1
        # A bundle lies on one node, so with pipeline stages each holds whole stages.
        bundle_ranks = math.lcm(each, config.tensor_parallel_size) if config.pipeline_parallel_size > 1 else each
        group = cleanup.enter_context(
            ray_cluster.reserve(count // each, on_gpu, config.placement_timeout, check, bundle_ranks // each)
        )
        self._actors: list[Any] = []
        self._local_ranks = FreezeWatch({})  # the actors on this node
        cleanup.callback(self._kill)
        for rank in range(count):
            strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank // bundle_ranks)
            gpus = int(10_000 / each) / 10_000 if on_gpu else 0  # Ray counts in ten-thousandths
            actor = ray.remote(WorkerActor).options(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy)
            self._actors.append(actor.remote())

        locations = self.call("location", [()] * count)
        here = ray.get_runtime_context().get_node_id()
        with contextlib.suppress(psutil.Error):
            local = {rank: psutil.Process(pid) for rank, (node, _, _, pid) in enumerate(locations) if node == here}
            self._local_ranks = FreezeWatch(local)
        one_node = all(node == here for node, *_ in locations)
        self.placements = []
        for node, address, own, _ in locations:
            on_its_node = [ids for other, _, ids, _ in locations if other == node]
            visible = tuple(dict.fromkeys(gpu for ids in on_its_node for gpu in ids))
            gpu = visible.index(own[0]) if on_gpu else None
            # On CPUs, the other replicas' ranks may be on this node too.
            sharing = each if on_gpu else len(on_its_node) * config.data_parallel_size
            self.placements.append(Placement(LOOPBACK if one_node else address, visible, gpu, sharing))

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        calls = [getattr(actor, method).remote(*each) for actor, each in zip(self._actors, arguments, strict=False)]
        waiting = calls
        while waiting:
            while not ray.wait(waiting, timeout=CHECK_SECONDS)[0]:
                self._check()
                self._local_ranks.check()
            (done,), waiting = ray.wait(waiting)
            try:
                ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise start_failure(calls.index(done), picklable_error(error.cause)) from error
            except ray.exceptions.RayError as error:
                raise start_failure(calls.index(done), error) from error
        return list(ray.get(calls))

    def _kill(self) -> None:
        if not ray.is_initialized():
            return
        for actor in self._actors:
            ray.kill(actor)
        deadline = time.monotonic() + DEATH_SECONDS
        # A call to a killed actor ends when Ray counts it as dead. Its process, and its memory, go a little later.
        last = [actor.location.remote() for actor in self._actors]
        ray.wait(last, num_returns=len(last), timeout=DEATH_SECONDS)
        while any(map(_is_alive, self._local_ranks.processes.values())) and time.monotonic() < deadline:
            time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    return False
