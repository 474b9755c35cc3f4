"""Launches csrc/narrow_matmul.cu: matmuls of up to 96 rows, which still take as long as reading their weights.

The kernel treats the weight as two halves of `width` rows each, which in a gated matmul are gate and up.
"""

import functools
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import MAX_STAGES, Kernel, dtype_macros, num_sms
from vattn.workers.kernels.hopper.operands import SWIZZLE_BYTES, gating, groups_map, tensor_map, wgmma_macro
from vattn.workers.kernels.hopper.skinny_matmul import MAX_SKINNY_ROWS, fewest_blocks

ROW_LIMITS = (32, 64, 96)  # a kernel is compiled for each; with more, fetching x from L2 takes too long
# csrc/skinny_matmul.cu saves a norm's launch. That makes it the faster for this many rows, or for a weight this small.
MAX_ROWS_FOR_SKINNY, MAX_WEIGHTS_FOR_SKINNY = 2, 8_000_000
RING_BYTES, MIN_STAGES = 216 << 10, 3
PANEL_CHOICES = (4, 3, 2, 1)
MAX_GROUPS = 16  # in a tile; a group is 8 rows of each half of the weight
MAX_SPLIT_K = 8
# An SM can fetch from L2 this many times its share of the memory's bandwidth. Its tile's x takes some of that.
L2_SPEED = 1.4
L2_TRAFFIC_COST = 0.02  # of tilings that the memory limits alike, this favours the one that fetches the least


class Tiling(NamedTuple):
    groups: int
    split_k: int
    panels: int  # of SWIZZLE_BYTES along K, in a pipeline stage
    blocks: int
    stages: int
    stage_bytes: int


@functools.cache
def _kernels(dtype: torch.dtype) -> dict[int, Kernel]:
    def kernel(rows: int) -> Kernel:
        macros = dtype_macros(dtype, dtype) | wgmma_macro("WGMMA", dtype, "acc", rows)
        macros |= {"MAX_ROWS": rows, "MAX_PANELS": PANEL_CHOICES[0], "RING_BYTES": RING_BYTES}
        return Kernel("narrow_matmul", 32 * MAX_GROUPS + 32, RING_BYTES // MAX_STAGES, macros, RING_BYTES)

    return {rows: kernel(rows) for rows in ROW_LIMITS}


def make_tiling(max_rows: int, width: int, k_panels: int, sms: int, groups: int, split_k: int) -> Tiling:
    # A warpgroup reads four groups, even if the tile's last has fewer.
    panel_bytes = max(16 * groups + max_rows, 64 * -(-groups // 4)) * SWIZZLE_BYTES
    most_panels = min(RING_BYTES // MIN_STAGES // panel_bytes, k_panels // split_k)
    panels = next(each for each in PANEL_CHOICES if each <= most_panels and k_panels % each == 0)
    blocks = fewest_blocks(-(-width // (8 * groups)) * split_k, sms)
    stage_bytes = panels * panel_bytes
    return Tiling(groups, split_k, panels, blocks, min(RING_BYTES // stage_bytes, MAX_STAGES), stage_bytes)


@functools.cache
def best_tiling(max_rows: int, width: int, k_panels: int, sms: int, may_split: bool) -> Tiling:
    def bytes_moved(tiling: Tiling) -> float:
        """What the memory could read in the time that the tiling takes."""
        groups, split_k, panels, blocks, *_ = tiling
        tiles = -(-width // (8 * groups)) * split_k
        slice_bytes = -(-k_panels // panels // split_k) * panels * SWIZZLE_BYTES
        from_l2 = -(-tiles // blocks) * (16 * groups + max_rows) * slice_bytes * sms / L2_SPEED
        partial_sums = 2 * split_k * max_rows * 4 * width  # written here, and read by the next norm
        from_memory = tiles // split_k * 16 * groups * k_panels * SWIZZLE_BYTES
        return max(from_memory, from_l2) + L2_TRAFFIC_COST * from_l2 + partial_sums

    splits = range(1, min(MAX_SPLIT_K if may_split else 1, k_panels) + 1)
    choices = product(range(1, min(MAX_GROUPS, width // 8) + 1), splits)
    return min((make_tiling(max_rows, width, k_panels, sms, *choice) for choice in choices), key=bytes_moved)


class NarrowMatmul:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight, self._bias, self._width, self._kernels = weight, bias, len(weight) // 2, _kernels(weight.dtype)
        self._k_panels, rest = divmod(weight.shape[1] * weight.element_size(), SWIZZLE_BYTES)
        self._fits = not (rest or len(weight) % 16)

    def suits(self, rows: int, may_split: bool = False) -> bool:
        """Whether this is the fastest kernel for x of that many rows. `may_split` is for `partial_sums`."""
        min_rows = 1 + (MAX_SKINNY_ROWS if self._weight.numel() <= MAX_WEIGHTS_FOR_SKINNY else MAX_ROWS_FOR_SKINNY)
        if not (self._fits and min_rows <= rows <= ROW_LIMITS[-1]):
            return False
        max_rows, tiling = self._tiling(rows, may_split)
        return max_rows <= max(16 * tiling.groups, ROW_LIMITS[0])  # or an SM would fetch more of x than of the weights

    def __call__(self, x: Tensor, gated: bool = False, gelu: bool = False) -> Tensor:
        """x @ weight.T + bias, put through `silu_mul` or `gelu_mul` if `gated`."""
        return self._launch(x, gating(gated, gelu), may_split=False)[0]

    def partial_sums(self, x: Tensor) -> Tensor:
        """[any number, rows, outputs], which add up to x @ weight.T + bias."""
        return self._launch(x, gated=0, may_split=True)

    def _tiling(self, rows: int, may_split: bool) -> tuple[int, Tiling]:
        max_rows = next(each for each in ROW_LIMITS if rows <= each)
        return max_rows, best_tiling(max_rows, self._width, self._k_panels, num_sms(self._weight.device), may_split)

    def _launch(self, x: Tensor, gated: int, may_split: bool) -> Tensor:
        x, rows, width = x.contiguous(), len(x), self._width
        max_rows, (groups, split_k, panels, blocks, *ring) = self._tiling(rows, may_split)
        out = x.new_empty(split_k, rows, width if gated else 2 * width)
        maps = tensor_map(x, rows), groups_map(self._weight, groups, panels, width)
        problem = (rows, width, groups, panels, self._k_panels // panels, split_k, *ring, gated)
        self._kernels[max_rows](blocks, *maps, self._bias, out, *problem)
        return out
