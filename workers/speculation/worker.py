"""The worker of an engine with --speculative-config."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from vattn.kvmem.arena import Arena
from vattn.kvmem.kept.keeper import KeeperAddress
from vattn.protos.worker_pb2 import Step
from vattn.workers.execution.kv_cache import Backends, build_attention
from vattn.workers.execution.loader import LoadOptions, can_capture
from vattn.workers.execution.runner import Runner
from vattn.workers.execution.worker import Loader, PendingResult, Worker
from vattn.workers.sampling.masks import read_masks
from vattn.workers.sampling.output import SamplerOutput
from vattn.workers.shard import Shard
from vattn.workers.spec.cache_spec import cache_places
from vattn.workers.spec.plan_messages import read_plan
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.batch import DraftedBatch, DraftedRequests, catch_up_batches
from vattn.workers.speculation.drafters.base import Drafter
from vattn.workers.speculation.drafters.draft_model import DraftModelDrafter
from vattn.workers.speculation.drafters.eagle3 import Eagle3Drafter
from vattn.workers.speculation.drafters.mtp import MtpDrafter
from vattn.workers.speculation.drafters.ngram import NgramDrafter
from vattn.workers.speculation.runner import SpeculativeRunner
from vattn.workers.speculation.target import TargetRunner
from vattn.workers.speculation.verifier import VerifierOutput
from vattn.workers.speculation.vision import VisionTargetRunner
from vattn.workers.speculation.warmup import warm_up_speculation

DRAFTERS: dict[str, type[Drafter]] = {
    "ngram": NgramDrafter,
    "draft_model": DraftModelDrafter,
    "mtp": MtpDrafter,
    "eagle3": Eagle3Drafter,
}


def open_worker(config: WorkerConfig, shard: Shard, keeper: KeeperAddress | None = None) -> Worker:
    return (SpeculativeWorker if config.speculative_config else Worker)(config, shard, keeper)


class SpeculativeWorker(Worker):
    _requests: DraftedRequests

    def __init__(self, config: WorkerConfig, shard: Shard, keeper: KeeperAddress | None = None) -> None:
        self._use_graphs = config.device != "cpu" and not config.enforce_eager
        self._drafter: Drafter | None = None
        self._speculator: SpeculativeRunner | None = None
        super().__init__(
            replace(config, enforce_eager=True), shard, keeper
        )  # the plain runner's graphs would go unused

    def close(self) -> None:
        self._drafter = self._speculator = None
        super().close()

    def _build_decoder(self, backends: Backends) -> tuple[Runner, Any]:
        config, shard, slots = self._config, self._shard, self._mapper.geometry.slots
        speculation = config.speculative_config
        assert speculation
        self._drafter = DRAFTERS[speculation.method](config, shard, slots, self._device)
        plain, sampler = super()._build_decoder(backends)
        self._requests, attention = DraftedRequests(slots), None
        if speculation.model:  # its layers follow the target's in each slot
            places = cache_places(config, shard.size)[config.model.cached_layers :]
            attention = build_attention(self._drafter.config, shard, backends, self._mapper, places)
        target = self._build_target(plain, self._use_graphs and can_capture(config, shard, plain.model))
        self._speculator = SpeculativeRunner(config, target, self._drafter, attention)
        return plain, sampler

    def _build_target(self, plain: Runner, graphs: bool) -> TargetRunner:
        runner_type = VisionTargetRunner if self._config.model.vision else TargetRunner
        return runner_type(self._config, self._shard, plain, graphs)

    def _warm_up(self, runner: Runner, sampler: Any) -> float:
        token_seconds = super()._warm_up(runner, sampler)
        assert self._speculator
        warm_up_speculation(self._config, self._mapper, self._speculator)
        return token_seconds

    def _load_model(self, load: Loader[Any], skipped: Collection[str] = ()) -> Any:
        def with_drafter(config: WorkerConfig, shard: Shard, arena: Arena | None, options: LoadOptions) -> Any:
            assert self._drafter
            target = load(config, shard, arena, options)
            self._drafter.load(target, arena)
            return target

        return super()._load_model(with_drafter, skipped)

    def _drop_model(self) -> None:
        assert self._drafter
        self._drafter.unload()
        super()._drop_model()

    def _launch_step(self, step: Step) -> PendingResult | None:
        runner, drafter, backend = self._speculator, self._drafter, self._mapper.backend
        assert runner, "the worker is closed"
        assert drafter
        batch, order = self._requests.advance_with_drafts(step)
        runner.verifier.update(step)
        runner.target.update(step)
        for admission in step.admitted:
            drafter.admit(admission.req_id, np.frombuffer(admission.token_ids, "<i4"))
        plan_result, output = self._mapper.prepare(read_plan(step.memory)), VerifierOutput(order)
        with self._offload.around(step) if self._offload else contextlib.nullcontext():
            if step.catch_ups:
                output.catch_up_start = backend.mark()
                for each in catch_up_batches(step, self._config.max_num_batched_tokens):
                    runner.catch_up(each)
            start = backend.mark()
            if len(order):
                self._forward(runner, batch)

        def sample(masks: bytes) -> PendingResult:
            if masks:
                runner.verifier.masks = read_masks(step, masks)
            if len(order):
                runner.verifier.verify(batch, self._requests, output)
                runner.accept(batch)
                runner.verifier.finish(batch, output)
            output.marks = start, backend.mark()
            return self._step_result(plan_result, self._end_step(runner, step, batch, output))

        if not step.masked:
            return sample(b"")
        self._sample_with_masks = sample
        return None

    def _forward(self, runner: SpeculativeRunner, batch: DraftedBatch) -> None:
        runner.draft(batch.requests.req_ids, batch.requests.starts, batch.drafts)
        runner.target.forward(batch)

    def _end_step(
        self, runner: SpeculativeRunner, step: Step, batch: DraftedBatch, output: VerifierOutput
    ) -> SamplerOutput:
        """A pipeline's last stage drafts here, for the next step."""
        return output
