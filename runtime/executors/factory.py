"""Starts the executor that --distributed-executor-backend asks for, one for each data-parallel replica."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError
from vattn.runtime.executors.base import Executor
from vattn.runtime.executors.local import LocalExecutor
from vattn.runtime.executors.settings import local_device, worker_config
from vattn.workers.spec.errors import KernelBuildError
from vattn.workers.spec.model_config import ModelConfig

log = logging.getLogger(__name__)


def start_executors(config: EngineConfig, model: ModelConfig, meanwhile: Callable[[], object]) -> list[Executor]:
    """If any worker cannot build a Hopper kernel, all of them start again without those kernels.

    A worker cannot change kernels by itself. They decide how its cache is laid out, which must be alike on all ranks,
    and by the time that one fails, the other ranks may be waiting for it in a collective.

    `meanwhile` is work of the driver's that can overlap with the start of worker processes. It is called on this
    thread, once or more, so it must cache its result. If it raises, no worker is left.
    """
    try:
        return _start(config, model, meanwhile)
    except KernelBuildError as error:
        if config.attention_backend == "hopper":
            raise ConfigError(
                f"--attention-backend hopper cannot run. Leave it out to use the portable kernels. The cause: {error}"
            ) from error
        log.warning(
            "The kernels for Hopper cannot be built, so the workers start again with the portable ones, which are "
            "slower. --no-hopper-kernels skips the attempt. The cause: %s",
            str(error),  # A handler may keep the record, and the error's traceback holds the failed worker.
        )
    gc.collect()  # A worker in this process measures its memory, so the failed one's tensors must be gone.
    return _start(replace(config, hopper_kernels=False), model, meanwhile)


def _start(config: EngineConfig, model: ModelConfig, meanwhile: Callable[[], object]) -> list[Executor]:
    if config.runs_in_process:
        meanwhile()  # Beside this worker it would contend for the GIL, and both may import transformers.
        return [LocalExecutor(worker_config(config, model, local_device(config)))]
    # These are late, so that a local engine does not load gRPC.
    from vattn.runtime.executors.remote import RemoteExecutor
    from vattn.runtime.executors.replicas import start_replicas

    if config.data_parallel_size > 1:
        return start_replicas(config, model, meanwhile)
    return [RemoteExecutor(config, model, meanwhile=meanwhile)]
