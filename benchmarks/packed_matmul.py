"""Times the matmuls by 4-bit weights on a GPU, beside those in bfloat16: `python -m benchmarks.packed_matmul`.

Calls run in a CUDA graph and take turns over several copies of the weights, so none finds them in L2. In bfloat16, a
dense layer runs on cuBLAS and the experts on vattn's kernels. The error is the largest relative difference of a token's
output from that in bfloat16, on the same weights.
"""

import functools
import multiprocessing
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import triton.testing
from torch import Tensor

from tests.workers.kernels.simulated_gpu import SimulatedGpu
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.packed import gpu, hopper
from vattn.workers.kernels.packed.layout import Empty, Encoding, PackedWeight
from vattn.workers.kernels.packed.reference import PackedKernels
from vattn.workers.kernels.triton_ops.moe.experts import fused_moe

WEIGHT_COPIES, BF16 = 4, torch.bfloat16
GROUP_SIZES = {Encoding.INT4: 128, Encoding.MXFP4: 32, Encoding.NVFP4: 16}
SCALES = {Encoding.INT4: (1, 16), Encoding.MXFP4: (126, 129), Encoding.NVFP4: (0x30, 0x40)}  # ranges of stored ones


class Layer(NamedTuple):
    name: str
    encoding: Encoding
    shapes: list[tuple[int, ...]]  # a dense layer's matrix, or the experts' gate_up and down
    tokens: tuple[int, ...]
    top_k: int = 0


LAYERS = [
    Layer("llama-8b gate_up", Encoding.INT4, [(28672, 4096)], (1, 32, 64, 256, 1024, 4096)),
    Layer("llama-8b down", Encoding.INT4, [(4096, 14336)], (1, 32, 256)),
    Layer("llama-8b gate_up", Encoding.NVFP4, [(28672, 4096)], (1, 256)),
    Layer("gpt-oss-20b experts", Encoding.MXFP4, [(32, 5760, 2880), (32, 2880, 2880)], (1, 24, 2048), top_k=4),
]


def allocate(layer: Layer, empty: Empty) -> list[PackedWeight]:
    return [
        PackedWeight.allocate(empty, layer.encoding, each, GROUP_SIZES[layer.encoding], BF16) for each in layer.shapes
    ]


def run(x: Tensor, routes: tuple[Tensor, Tensor], weights: Sequence[PackedWeight] | Sequence[Tensor]) -> Tensor:
    first, last = weights[0], weights[-1]
    if isinstance(first, PackedWeight) and isinstance(last, PackedWeight):
        kernels: PackedKernels = hopper if is_hopper(x.device) else gpu
        return kernels.fused_moe(x, *routes, first, last) if len(weights) > 1 else kernels.matmul(x, first, None)
    assert isinstance(first, Tensor)
    assert isinstance(last, Tensor)
    return fused_moe(x, *routes, first, last) if len(weights) > 1 else F.linear(x, first)


def compile_case(arch: int, case: tuple[Layer, int, bool]) -> None:
    """Fills Triton's cache on disk, without touching the GPU."""
    layer, tokens, packed = case
    with pytest.MonkeyPatch.context() as patch:
        empty = SimulatedGpu(arch, patch).empty
        routes = empty(tokens, layer.top_k, dtype=torch.int32), empty(tokens, layer.top_k, dtype=torch.float32)
        wide = [empty(*shape) for shape in layer.shapes]
        weights = allocate(layer, lambda shape, dtype: empty(*shape, dtype=dtype))
        run(empty(tokens, layer.shapes[0][-1]), routes, weights if packed else wide)


def random_weights(layer: Layer, device: str) -> tuple[list[PackedWeight], list[Tensor]]:
    """Packed, and the same in bfloat16."""
    packed, wide = allocate(layer, lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)), []
    for weight in packed:
        weight.values.view(torch.uint8).random_()
        weight.scales.random_(*SCALES[layer.encoding])
        weight.channel_scales.fill_(0.005)
        matrices = [weight[expert] for expert in range(len(weight.values))] if layer.top_k else [weight]
        wide.append(torch.stack([matrix.dequantize().to(BF16) for matrix in matrices]).squeeze(0))
    return packed, wide


def microseconds(calls: Sequence[Callable[[], Tensor]]) -> float:
    milliseconds = triton.testing.do_bench_cudagraph(lambda: [call() for call in calls], rep=2, return_mode="median")
    return 1e3 * float(milliseconds) / len(calls)


def measure(layer: Layer, device: str = "cuda") -> None:
    copies = [random_weights(layer, device) for _ in range(WEIGHT_COPIES)]
    for tokens in layer.tokens:
        x = torch.randn(tokens, layer.shapes[0][-1], dtype=BF16, device=device)
        shares, chosen = torch.rand(tokens, layer.shapes[0][0], device=device).topk(layer.top_k)
        routes = chosen.int(), shares
        packed, wide = ([functools.partial(run, x, routes, each[kind]) for each in copies] for kind in (0, 1))
        got, want = packed[0]().float(), wide[0]().float()
        error = ((got - want).norm(dim=1) / want.norm(dim=1)).max()
        ours, theirs = microseconds(packed), microseconds(wide)
        times = f"{ours:9.1f}{theirs:10.1f}{theirs / ours:10.2f}"
        print(f"{layer.name:21}{layer.encoding:6}{tokens:7}{times}{error:8.4f}", flush=True)


def main() -> None:
    cases = [(layer, tokens, packed) for layer in LAYERS for tokens in layer.tokens for packed in (True, False)]
    with multiprocessing.get_context("fork").Pool() as pool:  # the forks must come before CUDA starts
        major, minor = torch.cuda.get_device_capability()
        compiled = pool.map_async(functools.partial(compile_case, 10 * major + minor), cases, chunksize=1)
        print(torch.cuda.get_device_name(), flush=True)
        compiled.wait()  # what fails there fails again below, with its traceback
    print(f"{'':27} tokens 4-bit us   bf16 us  speed-up   error")
    for layer in LAYERS:
        measure(layer)


if __name__ == "__main__":
    main()
