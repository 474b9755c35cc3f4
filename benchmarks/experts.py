"""Times a layer of experts on a GPU, beside its floor: `python -m benchmarks.experts [--sweep]`.

A call routes the tokens from random logits, runs their experts and adds the result to the residual. Calls run in a
CUDA graph and take turns over several layers' weights, so none finds its weights in L2. The floor is the time to read
the chosen experts once, or to do their arithmetic if that is longer.

--sweep then changes one setting of the tiles at a time. Those that win go in workers/kernels/triton_ops/moe/tiles.py.
"""

import argparse
import functools
import itertools
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pytest
import torch
import triton.testing
from torch import Tensor

from tests.workers.kernels.simulated_gpu import SimulatedGpu
from vattn.workers.kernels.fp8 import FP8, MAX_UNQUANTIZED_ROWS, Fp8Weight
from vattn.workers.kernels.triton_ops.moe.experts import choose_tiles, fused_moe, tile_table
from vattn.workers.kernels.triton_ops.moe.routing import select_experts
from vattn.workers.kernels.triton_ops.moe.tiles import GroupedTile, Matvec, MatvecTile, Skinny, Sorted, Tiles

BYTES_PER_SECOND, FLOPS = 3.35e12, 989e12  # an H100 SXM's data sheet; in FP8 it has twice the FLOPs
WEIGHT_COPIES = 3
FP8_BLOCK = 128


class Layer(NamedTuple):
    experts: int  # with the shared one
    top_k: int
    shared: bool
    width: int
    inner: int
    fp8: bool


LAYERS = {
    "qwen3-30b-a3b": Layer(128, 8, False, 2048, 768, False),
    "qwen3-30b-a3b-fp8": Layer(128, 8, False, 2048, 768, True),
    "qwen3.5-35b-a3b": Layer(257, 8, True, 2048, 512, False),
    "qwen3.5-35b-a3b-fp8": Layer(257, 8, True, 2048, 512, True),
}
Weights = list[Tensor | Fp8Weight]  # gate_up and down
Empty = Callable[..., Tensor]  # makes a tensor from its sizes and a dtype
# Takes the layer, x, the logits, the weights and the residual, and adds the experts' output to the residual.
Kernels = Callable[[Layer, Tensor, Tensor, Weights, Tensor], None]


class Job(NamedTuple):
    layer: str
    tokens: int
    label: str
    kernels: Kernels


def our_kernels(
    tiles: Tiles | None, layer: Layer, x: Tensor, logits: Tensor, weights: Weights, residual: Tensor
) -> None:
    topk_ids, topk_weights = select_experts(logits, layer.top_k, True, layer.shared)
    fused_moe(x, topk_ids, topk_weights, weights[0], weights[1], residual, tiles=tiles)


def make_weights(layer: Layer, empty: Empty) -> Weights:
    def weight(outputs: int, inputs: int) -> Tensor | Fp8Weight:
        if not layer.fp8:
            return empty(layer.experts, outputs, inputs, dtype=torch.bfloat16)
        scales = empty(layer.experts, inputs // FP8_BLOCK, outputs, dtype=torch.float32)
        return Fp8Weight(empty(layer.experts, outputs, inputs, dtype=FP8), scales, FP8_BLOCK)

    return [weight(2 * layer.inner, layer.width), weight(layer.width, layer.inner)]


def floor_seconds(layer: Layer, tokens: int, experts_read: float) -> float:
    weights, pairs = 3 * layer.width * layer.inner, tokens * (layer.top_k + layer.shared)
    in_fp8 = layer.fp8 and pairs > MAX_UNQUANTIZED_ROWS * layer.experts
    reading = experts_read * weights * (1 if layer.fp8 else 2) / BYTES_PER_SECOND
    return max(reading, 2 * pairs * weights / FLOPS / (2 if in_fp8 else 1))


def _changes(tile: MatvecTile | GroupedTile) -> Iterator[tuple[str, int]]:
    yield from (("block_n", tile.block_n * 2), ("block_n", tile.block_n // 2), ("num_warps", 12 - tile.num_warps))
    if isinstance(tile, GroupedTile):
        yield from (("weights_first", not tile.weights_first), ("block_k", 192 - tile.block_k))
        yield from (("num_stages", tile.num_stages + 1), ("num_stages", tile.num_stages - 1))


def neighbours(tiles: Tiles, table: Sequence[Tiles]) -> dict[str, Tiles]:
    """The rows beside `tiles` in its table, and `tiles` with one setting changed. The keys say what differs."""
    index = table.index(tiles)
    rows = {"the row before": index - 1, "the row after": index + 1}
    found = {label: table[row] for label, row in rows.items() if 0 <= row < len(table)}
    if isinstance(tiles, Skinny):
        return found
    if isinstance(tiles, Sorted):
        for rows in tiles.down.max_rows - 16, tiles.down.max_rows + 16:
            found[f"max_rows={rows}"] = Sorted(*(each._replace(max_rows=rows) for each in tiles))
        return found
    for changes in zip(_changes(tiles.gate_up), _changes(tiles.down), strict=True):
        for matmul, (setting, value) in zip(("gate_up", "down"), changes, strict=True):
            tile = getattr(tiles, matmul)._replace(**{setting: value})
            if isinstance(tiles, Matvec) or tiles.block_m * tile.block_n <= 128 * 32 * tile.num_warps:  # or it spills
                found[f"{matmul}.{setting}={value}"] = tiles._replace(**{matmul: tile})
    return found


def plan(
    layers: Sequence[str], tokens: Sequence[int], swept: Sequence[str], others: Mapping[str, Kernels], arch: int = 90
) -> list[Job]:
    """The table's tiles come first. The sweep takes the cases in turn, so that it covers all if its time runs out."""
    cases = list(itertools.product(layers, tokens))
    first = {"table": functools.partial(our_kernels, None), **others}
    sweeps = []
    for name, count in cases:
        layer = LAYERS[name]
        with pytest.MonkeyPatch.context() as patch:
            down, per_token = make_weights(layer, SimulatedGpu(arch, patch).empty)[1], layer.top_k + layer.shared
            tiles, table = choose_tiles(count, per_token, down), list(tile_table(count * per_token, down).values())
        choices = neighbours(tiles, table) if name in swept else {}
        # The kernels for a few tokens read an expert again for each of its tokens, so they suit no large batch.
        choices = {label: tiles for label, tiles in choices.items() if count <= 32 or not isinstance(tiles, Matvec)}
        choices = {label: tiles for label, tiles in choices.items() if count == 1 or not isinstance(tiles, Skinny)}
        sweeps.append(
            [Job(name, count, label, functools.partial(our_kernels, each)) for label, each in choices.items()]
        )
    jobs = [Job(*case, label, kernels) for label, kernels in first.items() for case in cases]
    return jobs + [job for turn in itertools.zip_longest(*sweeps) for job in turn if job]


def compile_job(arch: int, job: Job) -> str | None:
    """Fills Triton's cache on disk, without touching the GPU. Returns the compiler's error, if any."""
    with pytest.MonkeyPatch.context() as patch:
        layer, gpu = LAYERS[job.layer], SimulatedGpu(arch, patch)
        x, logits = gpu.empty(job.tokens, layer.width), gpu.empty(job.tokens, layer.experts)
        try:
            job.kernels(layer, x, logits, make_weights(layer, gpu.empty), x)
        except Exception as error:
            return repr(error)
    return None


def _random(*sizes: int, dtype: torch.dtype) -> Tensor:
    """Weights get a deviation of 0.02. In FP8 that is their scales' size."""
    values = torch.randn(sizes, dtype=torch.bfloat16, device="cuda")
    return (values.mul_(0.02) if dtype != FP8 else values).to(dtype)


class Case:
    """One layer at one number of tokens, on the GPU."""

    def __init__(self, layer: Layer, tokens: int, weights: Sequence[Weights]) -> None:
        self._layer, self._weights = layer, weights
        self._x = torch.randn(tokens, layer.width, dtype=torch.bfloat16, device="cuda")
        # A few tokens read little of each copy, so they need more calls to push it out of L2.
        calls = WEIGHT_COPIES * (4 if tokens <= 32 else 1)
        self._logits = [self._x.new_empty(tokens, layer.experts).normal_() for _ in range(calls)]
        chosen = [select_experts(each, layer.top_k, True, layer.shared)[0].unique() for each in self._logits]
        self.floor = floor_seconds(layer, tokens, sum(map(len, chosen)) / calls)
        self._expected = self._output(functools.partial(our_kernels, None))

    def _output(self, kernels: Kernels) -> Tensor:
        residual = torch.zeros_like(self._x)
        kernels(self._layer, self._x, self._logits[0], self._weights[0], residual)
        return residual.float()

    def difference(self, kernels: Kernels) -> float:
        """The largest relative difference of a token's output from that with the table's tiles."""
        return float(((self._output(kernels) - self._expected).norm(dim=1) / self._expected.norm(dim=1)).max())

    def seconds(self, kernels: Kernels) -> float:
        residual = torch.zeros_like(self._x)

        def calls() -> None:
            for logits, weights in zip(self._logits, itertools.cycle(self._weights)):
                kernels(self._layer, self._x, logits, weights, residual)

        return float(triton.testing.do_bench_cudagraph(calls, rep=2, return_mode="median")) / 1e3 / len(self._logits)


def main(argv: Sequence[str] | None = None, others: Mapping[str, Kernels] | None = None) -> None:
    """`others` are kernels to time beside ours, by their labels."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 24, 128, 1024, 8192])
    parser.add_argument("--sweep", nargs="*", choices=LAYERS, help="try other tiles for these layers, or for all")
    parser.add_argument("--seconds", type=float, default=600, help="stop after this long")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.seconds
    weights = functools.cache(lambda name: [make_weights(LAYERS[name], _random) for _ in range(WEIGHT_COPIES)])
    case_of = functools.cache(lambda name, tokens: Case(LAYERS[name], tokens, weights(name)))
    times: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)

    with multiprocessing.get_context("fork").Pool() as pool:  # the forks must come before CUDA starts
        major, minor = torch.cuda.get_device_capability()
        swept = [] if args.sweep is None else args.sweep or args.layers
        jobs = plan(args.layers, args.tokens, swept, others or {}, 10 * major + minor)
        errors = pool.imap(functools.partial(compile_job, 10 * major + minor), jobs)
        print(torch.cuda.get_device_name(), flush=True)
        for done, job in enumerate(jobs):
            try:
                error = errors.next(max(deadline - time.monotonic(), 0))
                if time.monotonic() > deadline:
                    raise multiprocessing.TimeoutError
            except multiprocessing.TimeoutError:
                print(f"The time ran out after {done} of {len(jobs)} timings.")
                break
            line = f"{job.layer:20}{job.tokens:5} {job.label:28}"
            if error:
                print(line, "does not compile:", error[-200:], flush=True)
                continue
            case = case_of(job.layer, job.tokens)
            if not (difference := case.difference(job.kernels)) < 0.06:
                print(line, f"is wrong by {difference:.3f}", flush=True)
                continue
            seconds = times[job.layer, job.tokens][job.label] = case.seconds(job.kernels)
            print(line, f"{seconds * 1e6:7.1f} us, {seconds / case.floor:.2f} times the floor", flush=True)

    print("\nMicroseconds: the floor, the table's tiles, and the fastest changes to them")
    for (name, tokens), each in times.items():
        faster = [label for label in sorted(each, key=each.__getitem__) if each[label] < 0.99 * each["table"]]
        labels = dict.fromkeys(["table", *(label for label in others or () if label in each), *faster[:4]])
        shown = ", ".join(f"{label} {each[label] * 1e6:.1f}" for label in labels)
        print(f"{name:20}{tokens:5} floor {case_of(name, tokens).floor * 1e6:.1f}, {shown}")


if __name__ == "__main__":
    main()
