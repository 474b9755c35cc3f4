"""Runs the largest speculative steps once, and captures the graphs of the usual ones."""

import numpy as np

from vattn.kvmem.mapper import Mapper
from vattn.protos.worker_pb2 import Admission, Sampling, Step
from vattn.workers.batch import LAST_SAMPLED, Batch, RunningRequests, SharedPrefix
from vattn.workers.execution.warmup import PROMPT_TOKENS, one_slot
from vattn.workers.spec.step_sizes import MAX_DRAFTED_ROWS
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.runner import SpeculativeRunner
from vattn.workers.speculation.verifier import VerifierOutput

FEW_DRAFTS = 3  # drafting's graphs are captured for up to this many and for the most, and for the rest when first used


def warm_up_speculation(config: WorkerConfig, mapper: Mapper, runner: SpeculativeRunner) -> None:
    budget, verifier = config.max_num_batched_tokens, runner.verifier
    length, max_rows = min(PROMPT_TOKENS, config.max_model_len, budget), min(budget, MAX_DRAFTED_ROWS)
    most, shapes = min(runner.buffers.max_drafts, length - 2), runner.shapes.all[::-1] if runner.shapes else []
    start = length - 1 - most  # of every decode
    if most < 1:
        return

    def batch(prefills: list[int], decodes: int, drafts: int, shared: bool = False) -> DraftedBatch:
        runner.buffers.num_computed_tokens.fill_(start)
        counts = np.array(prefills + [1] * decodes)
        is_decode, token_ids = counts == 1, np.array([0] * sum(prefills) + [LAST_SAMPLED] * decodes)
        prefixes = [SharedPrefix(start, np.arange(decodes))] if shared else []
        requests = Batch(np.full(len(counts), req_id), start * is_decode, counts, token_ids, decodes, prefixes)
        return DraftedBatch(requests, drafts * is_decode, np.full(len(counts), LAST_SAMPLED))

    def run(step: DraftedBatch) -> None:
        runner.draft(step)
        runner.forward(step)
        verifier.verify(step, RunningRequests(0), VerifierOutput(step.drafts))
        runner.accept(step)

    with one_slot(mapper, length) as req_id:
        for temperature in 1, 0:
            sampling = Sampling(temperature=temperature, top_p=1, repetition_penalty=1)
            verifier.update(Step(admitted=[Admission(req_id=req_id, sampling=sampling)]))
            run(batch([length] * (budget // length), 0, 0))
            for shared in False, True:
                run(batch([], min(config.max_num_seqs, max_rows // (1 + most)), most, shared))
            for shape in (shape for shape in shapes if not shape.prefills):
                for drafts in {*range(1, min(FEW_DRAFTS, most) + 1), most}:
                    if shape.requests * (1 + drafts) <= max_rows:
                        runner.draft(batch([], 1, drafts), shape)
            verifier.update(Step(released=[req_id]))
        for shape in shapes:
            prefills = [2] if shape.prefills else []
            for drafts in range(min(shape.requests - len(prefills), 2)):  # a graph is the same for any number but 0
                step = batch(prefills, 1, drafts)
                runner.forward(step, shape)
                runner.accept(step, shape)
