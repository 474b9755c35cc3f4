"""Starts the workers of all data-parallel replicas at once, so that they load their weights side by side."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import EngineError
from vattn.runtime.executors.base import Executor
from vattn.runtime.executors.remote import RemoteExecutor
from vattn.workers.spec.model_config import ModelConfig


def start_replicas(
    config: EngineConfig, model: ModelConfig, meanwhile: Callable[[], object] = lambda: None
) -> list[Executor]:
    """The first failure, or Ctrl-C, ends the other starts, and leaves no worker behind."""
    cancelled = threading.Event()

    def check() -> None:
        if cancelled.is_set():
            raise EngineError("The start was cancelled.")

    with contextlib.ExitStack() as stack:
        if config.executor_backend != "mp":
            from vattn.runtime.executors import ray_cluster  # late, since subprocesses need no Ray

            stack.enter_context(ray_cluster.connect())
            config = replace(config, device=ray_cluster.device_for_replicas(config))
        threads = stack.enter_context(ThreadPoolExecutor(config.data_parallel_size, "vattn-start"))
        starts: list[Future[Executor]] = []
        try:
            for replica in range(config.data_parallel_size):
                starts.append(threads.submit(RemoteExecutor, config, model, replica, check))
            meanwhile()
            for start in as_completed(starts):
                start.result()
        except BaseException:
            cancelled.set()
            for start in starts:
                if not start.exception():
                    start.result().close()
            raise
    return [start.result() for start in starts]
