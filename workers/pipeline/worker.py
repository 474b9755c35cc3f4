"""The worker of a stage. Every stage gets every step, and applies the same memory plan. Only the last one samples."""

import contextlib
from dataclasses import replace

import numpy as np

from vattn.kvmem.kept.keeper import KeeperAddress
from vattn.protos.worker_pb2 import Step
from vattn.workers.batch import LAST_SAMPLED, Batch, RunningRequests
from vattn.workers.execution.kv_cache import Backends, build_attention
from vattn.workers.execution.loader import load_model
from vattn.workers.execution.runner import Runner
from vattn.workers.execution.worker import PendingResult, Worker
from vattn.workers.pipeline.links import Links
from vattn.workers.pipeline.runner import StageRunner
from vattn.workers.sampling.output import SamplerOutput
from vattn.workers.sampling.sampler import Sampler
from vattn.workers.shard import Shard
from vattn.workers.spec.cache_spec import cache_places
from vattn.workers.spec.pipeline.stages import split_layers
from vattn.workers.spec.plan_messages import read_plan
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.transfer import Ints


class StageRequests(RunningRequests):
    """A request's last token was sampled on another device, so it comes with the step."""

    def advance(self, step: Step) -> tuple[Batch, Ints]:
        batch, order = super().advance(step)
        if len(rows := np.flatnonzero(batch.token_ids[batch.first_tokens] == LAST_SAMPLED)):
            batch.token_ids[batch.first_tokens[rows]] = np.array(step.last_token_ids[:])[order[rows]]
        return batch, order


class StageWorker(Worker):
    def __init__(self, config: WorkerConfig, shard: Shard, keeper: KeeperAddress | None = None) -> None:
        """`shard` has its stage, and its place among that stage's ranks. It warms up alone; then `connect` it."""
        stages = config.pipeline_parallel_size
        self._layers, self._is_last = split_layers(config.model.layers, stages)[shard.stage], shard.stage == stages - 1
        if config.kv_offloading_size:
            config = replace(config, kv_offloading_size=config.kv_offloading_size // stages)
        super().__init__(config, replace(shard, layers=self._layers), keeper)

    def connect(self, links: Links) -> None:
        self._runner.links = links

    @property
    def _runner(self) -> StageRunner:
        assert self._parts, "the worker is closed"
        runner = self._parts[0]
        assert isinstance(runner, StageRunner)
        return runner

    def _build_decoder(self, backends: Backends) -> tuple[Runner, Sampler]:
        config, model = self._config, self._load_model(load_model)
        self._requests, places = StageRequests(self._mapper.geometry.slots), cache_places(config, self._shard.size)
        attention = build_attention(config, self._shard, backends, self._mapper, places)
        graph_requests = config.max_num_seqs if self._on_gpu and not config.enforce_eager else 0
        runner = StageRunner(model, attention, graph_requests, config.max_num_batched_tokens, self._layers)
        runner.adapters = self._adapters
        return runner, self._build_sampler(runner)

    def _warm_up(self, runner: Runner, sampler: Sampler | None) -> float:
        return super()._warm_up(runner, sampler if self._is_last else None)

    def _launch_step(self, step: Step) -> PendingResult | None:
        if self._is_last:
            return super()._launch_step(step)
        plan_result = self._mapper.prepare(read_plan(step.memory))
        with self._offload.around(step) if self._offload else contextlib.nullcontext():
            self._run_layers(step)
        result = self._step_result(plan_result, SamplerOutput(np.zeros(0, int)))
        if not step.masked:
            return result
        self._sample_with_masks = lambda masks: result  # A step and its masks have one result on every rank.
        return None

    def _run_layers(self, step: Step) -> None:
        """The work of a stage before the last."""
        batch, order = self._requests.advance(step)
        if self._adapters:
            self._adapters.start_step(step, batch)
        if len(order):
            self._runner.run(batch)
