"""Starts one engine or the replicas of --data-parallel-size, and acts on all the replicas of either."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait

from vattn.protos.worker_pb2 import Command
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.core import Engine
from vattn.runtime.engine.data_parallel import DataParallelEngine
from vattn.runtime.engine.held_requests import HoldReason, PauseMode
from vattn.runtime.executors.base import Executor

AnyEngine = Engine | DataParallelEngine


def start_engine(config: EngineConfig, executors: Sequence[Executor]) -> AnyEngine:
    return Engine(config, executors[0]) if len(executors) == 1 else DataParallelEngine(config, executors)


def replicas_of(engine: AnyEngine) -> Sequence[Engine]:
    return [engine] if isinstance(engine, Engine) else engine.replicas


def run_on_replicas(engine: AnyEngine, command_for: Callable[[int], Command | None]) -> None:
    """Run a command on all at once, given each one's number. One that has stopped for good counts only if all have."""
    replicas = replicas_of(engine)
    futures = [replica.run_when_idle(command_for(number)) for number, replica in enumerate(replicas)]
    wait(futures)
    for replica, future in zip(replicas, futures, strict=True):
        if engine.error or not replica.error:
            future.result()


def hold_requests(engine: AnyEngine, reason: HoldReason, mode: PauseMode) -> None:
    """Returns once no replica runs a request. New ones wait until `release_requests`."""
    for replica in replicas_of(engine):
        replica.hold(reason, mode)
    run_on_replicas(engine, lambda _: None)


def release_requests(engine: AnyEngine, reason: HoldReason) -> None:
    for replica in replicas_of(engine):
        replica.release(reason)
