"""Launches csrc/tiled_matmul.cu for the matmuls of many rows at which it beats cuBLAS.

Those are an MLP's first matmul with its activation fused, and split-K matmuls that have a long K and few tiles. The
kernel treats the weight as two halves of `width` rows each, which in a gated matmul are gate and up.
"""

import functools
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import Kernel, dtype_macros, num_sms
from vattn.workers.kernels.hopper.operands import gating, tensor_map, wgmma_macro

TILE_M = 128
TILE_N_CHOICES = (64, 96, 112, 128)  # outputs from each half of the weight; a kernel is compiled for each
K_BYTES = 128  # of each row, in a pipeline stage
SPLIT_K_CHOICES = (2, 3, 4)

# Beyond these limits, cuBLAS is faster.
MIN_UTILIZATION = 0.88
MIN_GATED_ROW_FILL, MIN_SPLIT_K_ROW_FILL = 0.78, 0.9  # x's rows, as a share of the rows that the tiles compute
MAX_SPLIT_K_ROWS, MIN_SPLIT_K_STEPS = 384, 128


class Tiling(NamedTuple):
    utilization: float  # the share of the SMs' time that goes to outputs, and not to idling or to overlapping tiles
    tile_n: int
    split_k: int
    blocks: int
    waves: int


@functools.cache
def _kernels(dtype: torch.dtype, stored: torch.dtype) -> dict[int, Kernel]:
    def kernel(tile_n: int) -> Kernel:
        macros = dtype_macros(dtype, stored) | {"TILE_N": tile_n, **wgmma_macro("WGMMA", stored, "acc", 2 * tile_n)}
        return Kernel("tiled_matmul", threads=384, stage_bytes=(TILE_M + 2 * tile_n) * K_BYTES, macros=macros)

    return {tile_n: kernel(tile_n) for tile_n in TILE_N_CHOICES}


def make_tiling(rows: int, width: int, clusters: int, tile_n: int, split_k: int) -> Tiling:
    """The tiling with this tile and split, on a GPU that runs `clusters` clusters of two blocks at once."""
    tiles_m, tiles_n = -(-rows // TILE_M), -(-width // tile_n)
    tile_pairs = split_k * (tiles_m * -(-tiles_n // 2) if tiles_m % 2 else tiles_m // 2 * tiles_n)
    waves = -(-tile_pairs // clusters)
    utilization = split_k * tiles_m * width / (waves * clusters * 2 * tile_n)
    return Tiling(utilization, tile_n, split_k, 2 * min(tile_pairs, clusters), waves)


@functools.lru_cache(4096)
def _best_tiling(rows: int, width: int, clusters: int, k_steps: int, gated: bool) -> Tiling | None:
    if rows < TILE_M or width < TILE_N_CHOICES[-1] or width % 4:
        return None
    tiles_m = -(-rows // TILE_M)
    # Up to two rows of tiles take as long as reading the weights does, so their unused rows cost nothing.
    if tiles_m > 2 and rows < tiles_m * TILE_M * (MIN_GATED_ROW_FILL if gated else MIN_SPLIT_K_ROW_FILL):
        return None
    options = []
    if gated:  # the narrowest tile is left out, since L2 could not keep up with it
        options = [make_tiling(rows, width, clusters, tile_n, 1) for tile_n in TILE_N_CHOICES[1:]]
    elif rows <= MAX_SPLIT_K_ROWS and k_steps >= MIN_SPLIT_K_STEPS:
        options = [make_tiling(rows, width, clusters, *choice) for choice in product(TILE_N_CHOICES, SPLIT_K_CHOICES)]
        options = [each for each in options if each.waves == 1]  # split-K pays only if all its tiles run at once
    # A wider tile is favoured a little, because it loads fewer bytes for each output.
    best = max(options, key=lambda each: each.utilization * each.tile_n / (each.tile_n + 8), default=None)
    return best if best and best.utilization >= MIN_UTILIZATION else None


class TiledMatmul:
    def __init__(self, dtype: torch.dtype, weight: Tensor, scales: Tensor | None = None) -> None:
        """`dtype` is the result's. In FP8, `scales` has one for each row of `weight`."""
        self._dtype, self._weight, self._scales, self._width = dtype, weight, scales, len(weight) // 2
        self._k_steps = -(-weight.shape[1] * weight.element_size() // K_BYTES)
        self._kernels, self._clusters = _kernels(dtype, weight.dtype), num_sms(weight.device) // 2

    def tiling_for(self, x: Tensor, gated: bool) -> Tiling | None:
        """The tiling to call this with, or None if the matmul is better left to cuBLAS."""
        supported = x.dtype == self._weight.dtype and len(self._weight) % 2 == 0
        return _best_tiling(len(x), self._width, self._clusters, self._k_steps, gated) if supported else None

    def __call__(
        self, x: Tensor, tiling: Tiling, gated: bool, scales: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        """x @ weight.T, put through `silu_mul` or `gelu_mul` if `gated`, or else as [split_k, rows, outputs] to add up.

        x has the weight's dtype, and its rows are a multiple of 16 bytes. In FP8, `scales` has one for each row of x.
        """
        x, rows, width = x.contiguous(), len(x), self._width
        maps = tensor_map(x, TILE_M // 2), tensor_map(self._weight, tiling.tile_n)
        out = x.new_empty((rows, width) if gated else (tiling.split_k, rows, 2 * width), dtype=self._dtype)
        for kernel in self._kernels.values():  # so all are loaded in the warm-up, and none when a step first needs it
            kernel.load()
        problem = (rows, width, self._k_steps, tiling.split_k, gating(gated, gelu))
        self._kernels[tiling.tile_n](tiling.blocks, *maps, out, scales, self._scales, *problem)
        return out
