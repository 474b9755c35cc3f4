"""Starts one engine, or the replicas of --data-parallel-size behind the same interface."""

from collections.abc import Sequence

from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.core import Engine
from vattn.runtime.engine.data_parallel import DataParallelEngine
from vattn.runtime.executors.base import Executor

AnyEngine = Engine | DataParallelEngine


def start_engine(config: EngineConfig, executors: Sequence[Executor]) -> AnyEngine:
    return Engine(config, executors[0]) if len(executors) == 1 else DataParallelEngine(config, executors)


def replicas_of(engine: AnyEngine) -> Sequence[Engine]:
    return [engine] if isinstance(engine, Engine) else engine.replicas
