"""Runs a GPU worker's largest steps once: that compiles kernels, captures graphs and finds the activations' peak."""

import contextlib
from collections.abc import Iterator
from itertools import product

import numpy as np
from torch import Tensor

from vattn.kvmem.geometry import round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.mapper import Mapper
from vattn.protos.worker_pb2 import Admission, Sampling, Step
from vattn.workers.batch import Batch, SharedPrefix
from vattn.workers.execution.cublas_warmup import MatmulRecorder
from vattn.workers.execution.graph_shapes import warms_up_with_sharing
from vattn.workers.execution.runner import Runner
from vattn.workers.execution.vision_runner import VisionRunner
from vattn.workers.sampling.output import SamplerOutput
from vattn.workers.sampling.sampler import MAX_LOGITS_ROWS, Sampler
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.stopwatch import Stopwatch

PROMPT_TOKENS = 256


@contextlib.contextmanager
def one_slot(mapper: Mapper, length: int) -> Iterator[int]:
    """The reqId of a slot with `length` tokens mapped, before the driver's ledger has any."""
    geometry = mapper.geometry
    tokens = round_up(length, geometry.tile)
    ledger = Ledger(geometry, geometry.bytes_for(tokens), deferred_reclamation=False, eager_allocation=False)

    def apply_plan(expected: int = 0) -> None:
        plan = ledger.commit(expected)
        ledger.confirm(plan, mapper.prepare(plan).held())

    apply_plan(ledger.grant.ceiling)
    req_id = ledger.take(tokens)
    if req_id is None:
        raise ConfigError(f"The model's weights leave no memory for a KV cache on {mapper.backend.device}.")
    apply_plan()
    if geometry.state_bytes:
        mapper.state_view(req_id).zero_()  # some rows resume from it before any has written it
    yield req_id
    ledger.free(req_id)
    apply_plan()


def warm_up(
    config: WorkerConfig, mapper: Mapper, runner: Runner, sampler: Sampler | None, stopwatch: Stopwatch
) -> float:
    """Returns the seconds that a prompt token takes, if offloading is on. All rows use one short slot of the cache.

    A pipeline stage without the model's head has no `sampler`.
    """
    length = min(PROMPT_TOKENS, config.max_model_len)
    with one_slot(mapper, length) as req_id:
        return _run_steps(config, mapper, runner, sampler, req_id, length, stopwatch)


def _run_steps(
    config: WorkerConfig,
    mapper: Mapper,
    runner: Runner,
    sampler: Sampler | None,
    req_id: int,
    length: int,
    stopwatch: Stopwatch,
) -> float:
    def batch(prefills: list[int], decodes: int, shared: bool = False) -> Batch:
        counts = np.array(prefills + [1] * decodes)
        prefixes = [SharedPrefix(length - 1, np.arange(decodes))] if shared else []
        return Batch(
            np.full(len(counts), req_id), length - counts, counts, np.zeros(counts.sum(), int), decodes, prefixes
        )

    image_features = runner.warm_up_tower() if isinstance(runner, VisionRunner) else None
    # The largest first, so that later steps fit the blocks that torch keeps from it.
    largest = batch([length] * max(config.max_num_batched_tokens // length, 1), 2, shared=True)
    hidden = runner.run(largest, every_token=True)
    matmuls = _run_head(config, runner, sampler, hidden, req_id) if sampler else MatmulRecorder()
    del hidden, image_features
    for prefills in ([length], [2], [2] * min(config.max_num_seqs, config.max_num_batched_tokens // 2 + 1)):
        runner.run(batch(prefills, 1))  # a back end may have other kernels for these
    with matmuls:
        runner.run(largest)
    stopwatch.lap("first steps")
    with contextlib.nullcontext() if config.is_replacement else matmuls.running_meanwhile(mapper.backend.device):
        for shape in runner.graphs.shapes.to_warm_up(config.is_replacement) if runner.graphs else ():
            runner.run(batch([2], 0) if shape.prefills else batch([], 1), graph=shape)
            if warms_up_with_sharing(shape):
                runner.run(batch([], 2, shared=True), graph=shape)
        stopwatch.lap("CUDA graphs")
    start = mapper.backend.mark()
    if config.kv_offloading_size:
        runner.run(largest)
    end = mapper.backend.mark()
    end.synchronize()
    stopwatch.lap("cuBLAS")
    return start.elapsed_time(end) / 1e3 / len(largest.token_ids)


def _run_head(config: WorkerConfig, runner: Runner, sampler: Sampler, hidden: Tensor, req_id: int) -> MatmulRecorder:
    rows = np.zeros(min(MAX_LOGITS_ROWS, config.max_num_seqs), int)
    for temperature, repetition_penalty in product((1, 0), (1.0, 1.5)):
        costly = Sampling(
            temperature=temperature, top_k=2, top_p=0.5, min_p=0.1, logprobs=1, repetition_penalty=repetition_penalty
        )
        sampler.update(Step(admitted=[Admission(req_id=req_id, sampling=costly)]))
        sampler.sample_rows(hidden, rows, rows + req_id, rows, rows, SamplerOutput(rows))
        sampler.update(Step(released=[req_id]))
    for few in (1, 3, 9, 33, 65):  # the head has kernels of its own for these
        runner.logits(hidden[:few])
    matmuls = MatmulRecorder()
    with matmuls:
        runner.logits(hidden[: len(rows)])
    return matmuls
