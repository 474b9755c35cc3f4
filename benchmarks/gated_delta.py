"""The time of one Gated DeltaNet layer on a GPU, between its projections: `python -m benchmarks.gated_delta`.

Each figure is from a CUDA graph that runs several layers one after another, with more states than the L2 cache holds.
Decode's floor is the time to read the states and write a quarter of them, at the speed of a large copy on the same GPU.
"""

import argparse
import statistics
from collections.abc import Callable

import numpy as np
import torch

from tests.workers.recurrent.support import Sizes, gpu_states
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.recurrent.gpu_layer import GpuRecurrentLayer
from vattn.workers.recurrent.inputs import plan_recurrent
from vattn.workers.recurrent.layer import Projections
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.spec.cache_spec import DEFERRED_TOKENS
from vattn.workers.transfer import padded, upload_nested

K_HEADS, DIM, WIDTH = 16, 128, 4
POSITION = 1000  # of each request's first token, so that it reads its state


def microseconds(work: Callable[[], object]) -> float:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def step(v_heads: int, counts: list[int], num_layers: int, graph: BatchShape | None = None) -> Callable[[], object]:
    """Runs the layers for requests of these token counts, padded as for `graph`."""
    channels, requests, decodes = (2 * K_HEADS + v_heads) * DIM, len(counts), counts.count(1)
    sizes = Sizes(K_HEADS, v_heads, DIM, DIM, WIDTH)
    layers = [GpuRecurrentLayer(*gpu_states(requests, sizes, torch.bfloat16, randn)) for _ in range(num_layers)]
    shape, columns = graph or BatchShape(sum(counts), requests, requests - decodes), [channels, v_heads * DIM]
    x = Projections(*randn(shape.tokens, sum(columns) + 2 * v_heads).split([*columns, v_heads, v_heads], 1))
    a_log, dt_bias = (randn(v_heads, dtype=torch.float32) for _ in range(2))
    weights = GatedDeltaWeights(randn(channels, WIDTH), a_log - 2, dt_bias, randn(DIM, dtype=torch.float32), 1e-6)
    batch = Batch(
        np.arange(requests), np.full(requests, POSITION), np.array(counts), np.zeros(sum(counts), int), decodes
    )
    tables = (
        padded(np.repeat(batch.req_ids, counts), shape.tokens, -1),
        POSITION + np.arange(shape.tokens),  # so that every fourth decode writes its state
        plan_recurrent(batch, requests - decodes, shape, layers[0].block_tokens),
    )
    inputs = upload_nested(x.z.device, tables)
    return lambda: [layer(x, weights, *inputs) for layer in layers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--v-heads", type=int, default=48, help="48 in Qwen3.5-27B, and 32 in Qwen3.5-35B-A3B")
    v_heads = parser.parse_args().v_heads
    source, target = randn(2, 1 << 28)
    # A kernel, since in a graph `copy_` may go to the copy engine.
    copy_speed = 2 * source.nbytes / microseconds(lambda: torch.neg(source, out=target))
    print(f"{torch.cuda.get_device_name()}, {v_heads} value heads; a copy moves {copy_speed / 1e6:.2f} TB/s")
    for requests, layers in (1, 48), (24, 8), (128, 4):
        time = microseconds(step(v_heads, [1] * requests, layers)) / layers
        floor = (1 + 1 / (DEFERRED_TOKENS + 1)) * requests * v_heads * DIM * DIM * 4 / copy_speed
        print(f"decode, {requests} requests: {time:.1f} us, floor {floor:.1f} us")
    for tokens, layers in (512, 24), (8192, 4):
        print(f"prefill, {tokens} tokens: {microseconds(step(v_heads, [tokens], layers)) / layers:.1f} us")
    mixed = step(v_heads, [480, 4] + [1] * 24, 8, BatchShape(512, 512, 32))
    print(f"prefills of 480 and 4 tokens and 24 decodes, padded for a graph: {microseconds(mixed) / 8:.1f} us")


if __name__ == "__main__":
    main()
