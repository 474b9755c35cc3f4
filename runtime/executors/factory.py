"""Starts the executor that --distributed-executor-backend asks for, one for each data-parallel replica."""

from vattn.runtime.config import EngineConfig
from vattn.runtime.executors.base import Executor
from vattn.runtime.executors.local import LocalExecutor
from vattn.runtime.executors.settings import local_device, worker_config
from vattn.workers.spec.model_config import ModelConfig


def start_executors(config: EngineConfig, model: ModelConfig) -> list[Executor]:
    if config.runs_in_process:
        return [LocalExecutor(worker_config(config, model, local_device(config)))]
    # These are late, so that a local engine does not load gRPC.
    from vattn.runtime.executors.remote import RemoteExecutor
    from vattn.runtime.executors.replicas import start_replicas

    return [RemoteExecutor(config, model)] if config.data_parallel_size == 1 else start_replicas(config, model)
