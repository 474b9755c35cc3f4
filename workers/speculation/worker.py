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
from vattn.workers.shard import Shard
from vattn.workers.spec.plan_messages import read_plan
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.batch import DraftedRequests
from vattn.workers.speculation.drafters.base import Drafter
from vattn.workers.speculation.drafters.draft_model import DraftModelDrafter
from vattn.workers.speculation.drafters.eagle3 import Eagle3Drafter
from vattn.workers.speculation.drafters.mtp import MtpDrafter
from vattn.workers.speculation.drafters.ngram import NgramDrafter
from vattn.workers.speculation.runner import SpeculativeRunner
from vattn.workers.speculation.verifier import VerifierOutput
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
        self._runner: SpeculativeRunner | None = None
        super().__init__(
            replace(config, enforce_eager=True), shard, keeper
        )  # the plain runner's graphs would go unused

    def close(self) -> None:
        self._drafter = self._runner = None
        super().close()

    def _build_decoder(self, backends: Backends) -> tuple[Runner, Any]:
        config, shard, slots = self._config, self._shard, self._mapper.geometry.slots
        speculation = config.speculative_config
        assert speculation
        self._requests = DraftedRequests(slots)
        self._drafter = DRAFTERS[speculation.method](config, shard, slots, self._device)
        target, sampler = super()._build_decoder(backends)
        attention = None
        if speculation.model:  # its layers follow the target's in each slot
            attention = build_attention(self._drafter.config, shard, backends, self._mapper, config.model.cached_layers)
        use_graphs = self._use_graphs and can_capture(config, shard, target.model)
        self._runner = SpeculativeRunner(config, target, self._drafter, attention, use_graphs)
        return target, sampler

    def _warm_up(self, runner: Runner, sampler: Any) -> float:
        token_seconds = super()._warm_up(runner, sampler)
        assert self._runner
        warm_up_speculation(self._config, self._mapper, self._runner)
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
        runner, drafter, backend = self._runner, self._drafter, self._mapper.backend
        assert runner, "the worker is closed"
        assert drafter
        batch, order = self._requests.advance_with_drafts(step)
        runner.verifier.update(step)
        for admission in step.admitted:
            drafter.admit(admission.req_id, np.frombuffer(admission.token_ids, "<i4"))
        plan_result, output = self._mapper.prepare(read_plan(step.memory)), VerifierOutput(order)
        with self._offload.around(step) if self._offload else contextlib.nullcontext():
            start = backend.mark()
            if len(order):
                runner.draft(batch)
                runner.forward(batch)

        def sample(masks: bytes) -> PendingResult:
            if masks:
                runner.verifier.masks = read_masks(step, masks)
            if len(order):
                runner.verifier.verify(batch, self._requests, output)
                runner.accept(batch)
                runner.verifier.finish(batch, output)
            output.marks = start, backend.mark()
            return self._step_result(plan_result, output)

        if not step.masked:
            return sample(b"")
        self._sample_with_masks = sample
        return None
