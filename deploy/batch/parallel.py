"""Data parallelism: runs each engine in a Ray actor of its own. Only the job's process touches the files."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray

from vattn.deploy.batch.answering import Answerer
from vattn.deploy.batch.entries import Entry
from vattn.deploy.batch.rows import Row
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, EngineError, VattnError
from vattn.runtime.executors import ray_cluster

CLOSE_SECONDS = 30.0
ENVIRONMENT = {  # of an engine's actor and its workers
    "OMP_WAIT_POLICY": "PASSIVE",  # engines on one machine share its cores, so idle threads must not spin
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",  # the engine calls ray.get on its own thread, not on the event loop
}


class EngineActor:
    async def start(self, config: EngineConfig, model_names: Sequence[str], job_id: str) -> int:
        self._answerer = await asyncio.to_thread(Answerer, config, model_names, job_id)
        return self._answerer.capacity

    async def answer(self, entry: Entry) -> Row:
        return await self._answerer.answer(entry)

    async def close(self) -> None:
        await asyncio.to_thread(self._answerer.close)


class RemoteAnswerer:
    """The job's side of an `EngineActor`."""

    def __init__(self, number: int) -> None:
        self.number, self.capacity = number, 0
        # The actor reserves nothing, as its workers do that. The dispatcher limits the calls, so Ray need not.
        options = {"num_cpus": 0, "max_concurrency": 1_000_000, "scheduling_strategy": "SPREAD"}
        self.actor: Any = ray.remote(EngineActor).options(**options, runtime_env={"env_vars": ENVIRONMENT}).remote()

    async def answer(self, entry: Entry) -> Row:
        with self.translate_ray_errors():
            row: Row = await self.actor.answer.remote(entry)
        return row

    @contextlib.contextmanager
    def translate_ray_errors(self) -> Iterator[None]:
        try:
            yield
        except ray.exceptions.RayTaskError as error:
            if not isinstance(error.cause, VattnError):
                raise
            kind = ConfigError if isinstance(error.cause, ConfigError) else EngineError
            raise kind(f"Engine {self.number}: {error.cause}") from error
        except ray.exceptions.RayError as error:
            raise EngineError(f"Engine {self.number} is lost ({type(error).__name__}).") from error


@contextlib.contextmanager
def engines_on_ray(config: EngineConfig, model_names: Sequence[str], job_id: str) -> Iterator[list[RemoteAnswerer]]:
    if config.distributed_executor_backend not in ("auto", "ray"):
        raise ConfigError(
            "With --data-parallel-size, Ray places the workers. Leave out --distributed-executor-backend."
        )
    config = replace(with_absolute_paths(config), distributed_executor_backend="ray")
    with ray_cluster.connect(), contextlib.ExitStack() as cleanup:
        count = config.data_parallel_size
        config = replace(config, device=ray_cluster.device_for_replicas(config), data_parallel_size=1)
        engines = [RemoteAnswerer(number) for number in range(count)]
        for engine in engines:
            cleanup.callback(ray.kill, engine.actor)
        starting = {engine.actor.start.remote(config, model_names, job_id): engine for engine in engines}
        while starting:
            (started,), _ = ray.wait(list(starting))
            with (engine := starting.pop(started)).translate_ray_errors():
                engine.capacity = ray.get(started)
        try:
            yield engines
        finally:
            ray.wait([engine.actor.close.remote() for engine in engines], num_returns=count, timeout=CLOSE_SECONDS)


def with_absolute_paths(config: EngineConfig) -> EngineConfig:
    """An actor may have another working directory."""
    names = ["model", "tokenizer", "chat_template"]
    if config.generation_config not in ("auto", "vllm"):
        names.append("generation_config")
    for name in names:
        if (path := getattr(config, name)) and os.path.exists(path):
            config = replace(config, **{name: os.path.abspath(path)})
    paths = {
        name: os.path.abspath(path) if os.path.exists(path) else path for name, path in config.adapter_paths.items()
    }
    return replace(config, lora_modules=[f"{name}={path}" for name, path in paths.items()] or None)
