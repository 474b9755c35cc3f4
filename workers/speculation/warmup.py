"""Runs the largest speculative steps once, and captures the graphs of the usual ones."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vattn.kvmem.mapper import Mapper
from vattn.protos.worker_pb2 import Admission, Sampling, Step
from vattn.workers.batch import LAST_SAMPLED, Batch, BatchShape, RunningRequests, SharedPrefix
from vattn.workers.execution.graph_shapes import warms_up_with_sharing
from vattn.workers.execution.warmup import PROMPT_TOKENS, one_slot
from vattn.workers.spec.step_sizes import MAX_DRAFTED_ROWS
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.runner import SpeculativeRunner
from vattn.workers.speculation.target import TargetRunner
from vattn.workers.speculation.verifier import VerifierOutput

FEW_DRAFTS = 3  # drafting's graphs are captured for up to this many and for the most, and for the rest when first used


class WarmUpSteps:
    """Steps whose rows all use one slot of `length` tokens. Making one resets the lengths, which accepting moves."""

    def __init__(self, config: WorkerConfig, target: TargetRunner) -> None:
        self._config, self._buffers = config, target.buffers
        self._shapes = target.shapes.to_warm_up(config.is_replacement) if target.shapes else []
        self._max_rows = min(config.max_num_batched_tokens, MAX_DRAFTED_ROWS)
        self.length = min(PROMPT_TOKENS, config.max_model_len, config.max_num_batched_tokens)
        self.max_drafts = min(target.buffers.max_drafts, self.length - 2)  # Without any, there is nothing to warm up.

    def largest(self, req_id: int) -> Iterator[DraftedBatch]:
        config, most = self._config, self.max_drafts
        yield self._batch(req_id, [self.length] * (config.max_num_batched_tokens // self.length), 0, 0)
        for shared in False, True:
            yield self._batch(req_id, [], min(config.max_num_seqs, self._max_rows // (1 + most)), most, shared)

    def for_drafting_graphs(self, req_id: int) -> Iterator[tuple[DraftedBatch, BatchShape]]:
        for shape in (shape for shape in self._shapes if not shape.prefills):
            for drafts in {*range(1, min(FEW_DRAFTS, self.max_drafts) + 1), self.max_drafts}:
                if shape.requests * (1 + drafts) <= self._max_rows:
                    yield self._batch(req_id, [], 1, drafts), shape

    def for_graphs(self, req_id: int) -> Iterator[tuple[DraftedBatch, BatchShape]]:
        for shape in self._shapes:
            prefills = [2] if shape.prefills else []
            for drafts in range(min(shape.requests - len(prefills), 2)):  # a graph is the same for any number but 0
                yield self._batch(req_id, prefills, 1, drafts), shape
                fits_two = self._config.max_num_seqs >= 2 and 2 * (1 + drafts) <= min(shape.requests, self._max_rows)
                if fits_two and warms_up_with_sharing(shape):
                    yield self._batch(req_id, [], 2, drafts, shared=True), shape

    def _batch(self, req_id: int, prefills: list[int], decodes: int, drafts: int, shared: bool = False) -> DraftedBatch:
        start = self.length - 1 - self.max_drafts  # of every decode
        self._buffers.num_computed_tokens.fill_(start)
        counts = np.array(prefills + [1] * decodes)
        is_decode, token_ids = counts == 1, np.array([0] * sum(prefills) + [LAST_SAMPLED] * decodes)
        prefixes = [SharedPrefix(start, np.arange(decodes))] if shared else []
        requests = Batch(np.full(len(counts), req_id), start * is_decode, counts, token_ids, decodes, prefixes)
        return DraftedBatch(requests, drafts * is_decode, np.full(len(counts), LAST_SAMPLED))


def warm_up_speculation(config: WorkerConfig, mapper: Mapper, runner: SpeculativeRunner) -> None:
    target, verifier, steps = runner.target, runner.verifier, WarmUpSteps(config, runner.target)
    if steps.max_drafts < 1:
        return

    def catch_up(batch: DraftedBatch, shape: BatchShape | None = None) -> None:
        if config.speculative_config and config.speculative_config.catches_up and not batch.drafts.any():
            runner.catch_up(replace(batch.requests, token_ids=np.zeros_like(batch.token_ids)), shape)

    with one_slot(mapper, steps.length) as req_id:
        for temperature in 1, 0:
            sampling = Sampling(temperature=temperature, top_p=1, repetition_penalty=1)
            verifier.update(Step(admitted=[Admission(req_id=req_id, sampling=sampling)]))
            for batch in steps.largest(req_id):
                catch_up(batch)
                runner.draft(batch.requests.req_ids, batch.requests.starts, batch.drafts)
                target.forward(batch)
                verifier.verify(batch, RunningRequests(0), VerifierOutput(batch.drafts))
                runner.accept(batch)
            for batch, shape in steps.for_drafting_graphs(req_id):
                runner.draft(batch.requests.req_ids, batch.requests.starts, batch.drafts, shape)
            verifier.update(Step(released=[req_id]))
        for batch, shape in steps.for_graphs(req_id):
            catch_up(batch, shape)
            target.forward(batch, shape)
            runner.accept(batch, shape)
