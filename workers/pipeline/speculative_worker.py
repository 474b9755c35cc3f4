"""The workers of the stages in an engine that speculates. The drafter is on the last stage, and drafts a step ahead."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from vattn.kvmem.backends.base import Mark
from vattn.kvmem.kept.keeper import KeeperAddress
from vattn.protos.worker_pb2 import Step, StepResult
from vattn.workers.execution.kv_cache import Backends
from vattn.workers.execution.runner import Runner
from vattn.workers.execution.warmup import one_slot
from vattn.workers.execution.worker import PendingResult
from vattn.workers.pipeline.links import Links
from vattn.workers.pipeline.runner import StageRunner
from vattn.workers.pipeline.speculative_runner import EarlierStageRunner, StageTargetRunner
from vattn.workers.pipeline.worker import StageWorker
from vattn.workers.sampling.output import SamplerOutput
from vattn.workers.sampling.sampler import Sampler
from vattn.workers.shard import Shard
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.batch import DraftedBatch, DraftedRequests
from vattn.workers.speculation.runner import SpeculativeRunner
from vattn.workers.speculation.verifier import VerifierOutput
from vattn.workers.speculation.warmup import WarmUpSteps
from vattn.workers.speculation.worker import SpeculativeWorker
from vattn.workers.transfer import Ints, download, upload


def open_stage(config: WorkerConfig, shard: Shard, links: Links) -> StageWorker:
    worker_type = StageWorker
    if config.speculative_config:
        worker_type = LastStageWorker if shard.stage == config.pipeline_parallel_size - 1 else EarlierStageWorker
    worker = worker_type(config, shard)
    worker.connect(links)
    return worker


class EarlierStageWorker(StageWorker):
    _requests: DraftedRequests

    def __init__(self, config: WorkerConfig, shard: Shard, keeper: KeeperAddress | None = None) -> None:
        self._use_graphs = config.device != "cpu" and not config.enforce_eager
        self._target: EarlierStageRunner | None = None
        super().__init__(replace(config, enforce_eager=True), shard, keeper)  # The plain runner needs no graphs.

    def close(self) -> None:
        self._target = None
        super().close()

    def _build_decoder(self, backends: Backends) -> tuple[Runner, Sampler]:
        plain, sampler = super()._build_decoder(backends)
        assert isinstance(plain, StageRunner)
        self._requests = DraftedRequests(self._mapper.geometry.slots)
        self._target = EarlierStageRunner(self._config, self._shard, plain, self._use_graphs)
        return plain, sampler

    def _warm_up(self, runner: Runner, sampler: Sampler | None) -> float:
        token_seconds, target = super()._warm_up(runner, sampler), self._target
        assert target
        steps = WarmUpSteps(self._config, target)
        if steps.max_drafts >= 1:
            with one_slot(self._mapper, steps.length) as req_id:
                for batch, shape in *((each, None) for each in steps.largest(req_id)), *steps.for_graphs(req_id):
                    target.forward(batch, shape)
                    if batch.drafts.any():
                        target.commit([req_id], [1])
        return token_seconds

    def _launch_step(self, step: Step) -> PendingResult | None:
        """States are advanced before the step's memory plan, which may copy them or unmap them."""
        assert self._target, "the worker is closed"
        for accepted in step.accepted:
            self._target.commit(accepted.req_ids, accepted.counts)
        return super()._launch_step(step)

    def _run_layers(self, step: Step) -> None:
        assert self._target
        batch, order = self._requests.advance_with_drafts(step)
        self._target.update(step)
        if len(order):
            self._target.forward(batch)


class LastStageWorker(SpeculativeWorker, StageWorker):
    def _build_target(self, plain: Runner, graphs: bool) -> StageTargetRunner:
        assert isinstance(plain, StageRunner)
        return StageTargetRunner(self._config, self._shard, plain, graphs)

    def _forward(self, runner: SpeculativeRunner, batch: DraftedBatch) -> None:
        runner.target.forward(batch)

    def _end_step(
        self, runner: SpeculativeRunner, step: Step, batch: DraftedBatch, output: VerifierOutput
    ) -> SamplerOutput:
        if not (drafts := np.array(step.next_drafts[:], int)).any():
            return output
        runner.draft(batch.requests.req_ids, batch.requests.lengths, drafts[output.order])
        (req_ids,) = upload(self._device, np.array(step.req_ids[:]))
        proposals, end = download(runner.buffers.proposals[req_ids]), self._mapper.backend.mark()
        return _OutputWithDrafts(**vars(output), drafts=drafts, proposals=proposals, drafted=end)


@dataclass(kw_only=True)
class _OutputWithDrafts(VerifierOutput):
    drafts: Ints  # how many each request has, in the step's order
    proposals: Tensor  # the host's copy of their rows of `Buffers.proposals`
    drafted: Mark  # the end of the drafting

    def write(self, result: StepResult) -> None:
        super().write(result)
        token_ids = self.proposals.numpy()[:, 1:]
        result.draft_token_ids.extend(token_ids[np.arange(token_ids.shape[1]) < self.drafts[:, None]].tolist())
        result.draft_seconds = self.marks[1].elapsed_time(self.drafted) / 1e3
