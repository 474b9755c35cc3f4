"""Gated DeltaNet's Triton kernels against its definition. Without a GPU, test_interpreter.py runs these tests."""

import functools
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import DEVICE, INTERPRETED
from tests.workers.recurrent.support import Requests, Sizes, random_projections
from vattn.workers.batch import BatchShape
from vattn.workers.recurrent import gpu_layer
from vattn.workers.recurrent.inputs import plan_recurrent
from vattn.workers.transfer import padded, upload_nested

pytestmark = [] if INTERPRETED else pytest.mark.gpu

QWEN_27B = Sizes(k_heads=16, v_heads=48, k_dim=128, v_dim=128)


def run_steps(sizes, dtype, steps):
    """A step is its graph's shape or None, and its requests' tokens. On a GPU, steps of one shape share a graph."""
    with closing(Requests(1 + max(max(counts) for _, counts in steps), sizes, dtype, DEVICE, True)) as requests:
        layer, graphs = gpu_layer.GpuRecurrentLayer(*requests.tensors), {}
        for graph, counts in steps:
            batch = requests.next_batch(counts)
            prefills = len(counts) - batch.num_decodes
            shape = graph or BatchShape(len(batch.token_ids), len(counts), prefills)
            positions = np.concatenate([np.arange(*span) for span in zip(batch.starts, batch.lengths, strict=True)])
            tables = (
                padded(np.repeat(batch.req_ids, batch.counts), shape.tokens, -1),
                padded(positions, shape.tokens),
                plan_recurrent(batch, prefills, shape, layer.block_tokens),
            )
            x = random_projections(shape.tokens, sizes, dtype, DEVICE)
            for each in x:
                each[len(batch.token_ids) :] = torch.nan
            inputs = upload_nested(torch.device(DEVICE), tables)
            if graph and not INTERPRETED:
                out = replay(graphs, graph, functools.partial(layer, x, requests.weights, *inputs), x, inputs)
            else:
                out = layer(x, requests.weights, *inputs)
            requests.check(batch, x, out)


def replay(graphs, shape, launch, x, inputs):
    req_ids, positions, recurrent = inputs
    tensors = [*x, req_ids, positions, *(table for table in recurrent if table is not None)]
    if shape not in graphs:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            graphs[shape] = graph, tensors, launch()
    graph, captured, out = graphs[shape]
    for target, source in zip(captured, tensors, strict=True):
        target.copy_(source)
    out.fill_(torch.nan)
    graph.replay()
    return out


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [(Sizes(2, 4, 16, 48), torch.float16), (Sizes(1, 3, 24, 16, width=3), torch.float32)],
    ids=["float16", "float32"],
)
def test_small_heads_in_every_kind_of_step(sizes, dtype, monkeypatch):
    monkeypatch.setattr(gpu_layer, "SCAN_PROGRAMS", 1)  # so that a program takes several requests in turn
    monkeypatch.setattr(gpu_layer, "MIXED_DECODE_PROGRAMS", 1)
    mixed, decoding = BatchShape(72, 8, 4), BatchShape(4, 4, 0)
    steps = [
        (None, {0: 131 if dtype == torch.float16 else 35, 1: 2, 2: 1}),
        (mixed, {2: 2, 1: 65 if dtype == torch.float16 else 17, 0: 1, 3: 1}),
        (mixed, {0: 3}),
        (decoding, {3: 1, 4: 1, 1: 1}),
        *[(decoding, {1: 1, 0: 1})] * 4,  # each writes its state once, at another step
        (mixed, {0: 2, 1: 2}),  # and begins a prefill with updates deferred
    ]
    run_steps(sizes, dtype, steps)


@pytest.mark.gpu
@pytest.mark.parametrize("only_triton", [False, True])
def test_the_heads_of_qwen_27b_in_every_kind_of_step(only_triton, monkeypatch):
    if only_triton:
        monkeypatch.setattr(gpu_layer.delta_decode, "supports", lambda *_: False)

    def decodes(count):
        return dict.fromkeys(range(10, 10 + count), 1)

    mixed, decoding = BatchShape(512, 512, 32), BatchShape(48, 48, 0)
    steps = [
        (None, {0: 700, 1: 64, 2: 2, 3: 129} | decodes(3)),
        (mixed, {0: 200, 1: 2, 2: 2, 3: 3, 4: 4, 5: 65, 6: 128, 7: 5, 8: 2} | decodes(40)),
        (mixed, {8: 300}),
        (decoding, dict.fromkeys(range(5), 1) | decodes(40)),
        *[(decoding, decodes(2) | {0: 1, 2: 1})] * 4,
        (mixed, {0: 70, 2: 3, 10: 2}),
    ]
    run_steps(QWEN_27B, torch.bfloat16, steps)
