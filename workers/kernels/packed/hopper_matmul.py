"""Launches csrc/packed_matmul.cu: matmuls by 4-bit weights, for dense layers and for experts."""

import functools
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.kernels.expert_mlp import ExpertMlp
from vattn.workers.kernels.hopper.compiler import MAX_SHARED_BYTES, Kernel, dtype_macros, num_sms
from vattn.workers.kernels.hopper.expert_matmul import MAX_EXPERTS
from vattn.workers.kernels.hopper.operands import SWIZZLE_BYTES, tensor_map, wgmma_macro_by_rows
from vattn.workers.kernels.packed.layout import BLOCK, Encoding, PackedWeight

# A kernel is compiled for each. The first has more pipeline stages, and can gather the rows of x one by one.
FEW_ROWS, MAX_ROWS = 32, 128
WARPGROUP_CHANNELS, MAX_WARPGROUPS = 64, 4
EXPERT_BOX_ROWS = 16  # in one copy of sorted rows, so x needs this many spare ones at its end
MAX_SPLIT_K, MAX_ROWS_TO_SPLIT = 8, 512

# What a tiling costs, in an SM's cycles, as fitted to times on an H200. A block of columns takes the first pair, and
# the second for each warpgroup. A pair is a constant, and what each row adds to it.
BLOCK_CYCLES, WARPGROUP_CYCLES = (210, 3), (170, 2.3)
TILE_CYCLES = 1000  # to fill the pipeline and to store the results
L2_BYTES_PER_CYCLE = 30


class Tiling(NamedTuple):
    warpgroups: int
    rows: int
    split_k: int = 1


def supports(weight: PackedWeight, dtype: torch.dtype) -> bool:
    """The kernel widens 4-bit floats with a factor that float16 cannot hold, and it counts in 32 bits."""
    aligned = weight.outputs % 16 == 0 and weight.outputs >= WARPGROUP_CHANNELS and weight.inputs % 8 == 0
    fits = weight.values.shape[:-3].numel() <= MAX_EXPERTS and weight.scales.nbytes < 1 << 33
    return aligned and fits and weight.inputs > 0 and (weight.encoding is Encoding.INT4 or dtype == torch.bfloat16)


@functools.cache
def _kernels(
    dtype: torch.dtype, encoding: Encoding, group_size: int, activation: str, experts: int
) -> dict[int, Kernel]:
    def kernel(rows: int) -> Kernel:
        channels = MAX_WARPGROUPS * WARPGROUP_CHANNELS
        stage_bytes = BLOCK * (channels * (4 * group_size + encoding.bits_for_group) // (8 * group_size) + 2 * rows)
        macros = dtype_macros(dtype, dtype) | wgmma_macro_by_rows(dtype, [24, *range(16, rows + 1, 16)], True)
        macros |= {"ENCODING": encoding.name, "GROUP_SIZE": group_size, "ACTIVATION": activation.upper()}
        macros |= {"MAX_ROWS": rows, "MAX_EXPERTS": experts, "STAGE_BYTES": stage_bytes}
        return Kernel("packed_matmul", 128 * (MAX_WARPGROUPS + 1), stage_bytes, macros, MAX_SHARED_BYTES - 4 * experts)

    return {rows: kernel(rows) for rows in (FEW_ROWS, MAX_ROWS)}


def _cycles(tiling: Tiling, tiles_m: int, channels: int, k_blocks: int, sms: int) -> float:
    warpgroups, rows, split_k = tiling
    tiles_n = -(-channels // (WARPGROUP_CHANNELS * warpgroups))
    waves, padded_rows = -(-tiles_m * tiles_n * split_k // sms), -(-rows // 16) * 16
    shared, each = (constant + for_row * padded_rows for constant, for_row in (BLOCK_CYCLES, WARPGROUP_CYCLES))
    block = shared + warpgroups * each
    partial_sums = 4 * split_k * tiles_m * rows * channels / (sms * L2_BYTES_PER_CYCLE)  # written, and read again
    return waves * (-(-k_blocks // split_k) * block + TILE_CYCLES) + partial_sums


def _warpgroup_choices(channels: int) -> range:
    return range(min(MAX_WARPGROUPS, channels // WARPGROUP_CHANNELS), 0, -1)


@functools.lru_cache(4096)
def dense_tiling(rows: int, channels: int, k_blocks: int, sms: int, split_cycles: float | None) -> Tiling:
    """`split_cycles` is what it costs to add partial sums up, or None if the result must be whole."""
    may_split = split_cycles is not None and rows <= MAX_ROWS_TO_SPLIT
    splits = range(1, min(MAX_SPLIT_K if may_split else 1, k_blocks) + 1)
    fewest = -(-rows // MAX_ROWS)
    sizes = [-(-rows // tiles_m) for tiles_m in range(fewest, 2 * fewest + 3)]

    def cycles(tiling: Tiling) -> float:
        adding = (split_cycles or 0) * (tiling.split_k > 1)
        return _cycles(tiling, -(-rows // tiling.rows), channels, k_blocks, sms) + adding

    return min(map(Tiling._make, product(_warpgroup_choices(channels), sizes, splits)), key=cycles)


@functools.lru_cache(4096)
def expert_tiling(max_rows: int, pairs: int, experts: int, channels: int, k_blocks: int, sms: int) -> Tiling:
    """For pairs that spread evenly. `max_rows` is FEW_ROWS or MAX_ROWS."""
    tiles_m = max(round(experts * (1 - (1 - 1 / experts) ** pairs)), -(-pairs // max_rows))
    tilings = (Tiling(warpgroups, -(-pairs // tiles_m)) for warpgroups in _warpgroup_choices(channels))
    return min(tilings, key=lambda tiling: _cycles(tiling, tiles_m, channels, k_blocks, sms))._replace(rows=max_rows)


def _launch(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    mlp: ExpertMlp | None,
    out: Tensor,  # [split_k, rows, outputs]
    tiling: Tiling,
    box_rows: int,
    x_rows: Tensor | None = None,
    ranges: Tensor | None = None,
) -> None:
    activation, limit = (mlp.activation, mlp.limit) if mlp else ("none", 0)
    kernels = _kernels(x.dtype, weight.encoding, weight.group_size, activation, 0 if ranges is None else MAX_EXPERTS)
    halves = 2 if activation in ("silu", "gelu") else 1
    channel_pairs = weight.values.view(-1, SWIZZLE_BYTES // weight.values.element_size())
    maps = tensor_map(x, box_rows), tensor_map(channel_pairs, WARPGROUP_CHANNELS * tiling.warpgroups // halves // 2)
    tensors = weight.scales, weight.channel_scales, bias, x_rows, ranges, out
    problem = len(x if ranges is None else ranges), weight.outputs, weight.columns // BLOCK
    tiles = tiling.warpgroups, box_rows, tiling.split_k, out.stride(1), out.stride(0) * (tiling.split_k > 1)
    kernel = kernels[FEW_ROWS if tiling.rows <= FEW_ROWS else MAX_ROWS]
    kernel(num_sms(x.device), *maps, *tensors, *problem, *tiles, float(limit))


def dense_matmul(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, mlp: ExpertMlp | None, out: Tensor, tiling: Tiling
) -> None:
    """Fills `out`, [split_k, rows, outputs], whose first two strides may be any. `mlp` gives the activation."""
    _launch(x, weight, bias, mlp, out, tiling, tiling.rows)


def experts_matmul(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    mlp: ExpertMlp | None,
    ranges: Tensor,
    tokens: Tensor | None,
    out: Tensor,
    tiling: Tiling,
) -> None:
    """As `expert_matmul`. x has a row for each pair, unless a tiling of FEW_ROWS is given each pair's token."""
    _launch(x, weight, bias, mlp, out[None], tiling, EXPERT_BOX_ROWS if tokens is None else 1, tokens, ranges)
