"""Starts the executor that --distributed-executor-backend asks for."""

from vattn.runtime.config import EngineConfig
from vattn.runtime.executors.base import Executor
from vattn.runtime.executors.local import LocalExecutor
from vattn.runtime.executors.settings import local_device, worker_config
from vattn.workers.spec.model_config import ModelConfig


def start_executors(config: EngineConfig, model: ModelConfig) -> list[Executor]:
    if config.tensor_parallel_size == 1 and config.distributed_executor_backend in ("auto", "uni"):
        return [LocalExecutor(worker_config(config, model, local_device(config)))]
    from vattn.runtime.executors.remote import RemoteExecutor  # late, so that a local engine does not load gRPC

    return [RemoteExecutor(config, model)]
