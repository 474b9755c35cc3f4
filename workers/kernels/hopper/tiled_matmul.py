"""Matmuls of many rows, by csrc/tiled_matmul.cu: the MLP's first with its activation, and long ones in parts."""

import functools
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import Kernel, processors, types
from vattn.workers.kernels.hopper.operands import tensor_map, wgmma

ROWS, STEP_BYTES = 128, 128  # of a tile; and of each row, in a stage
COLUMNS = (64, 96, 112, 128)  # of each half of the weights in a tile; a kernel for each
PARTS = (2, 3, 4)

# cuBLAS is quicker beyond these.
LEAST_FILL = 0.88  # of the GPU's time that must go to tiles
LEAST_GATED, LEAST_IN_PARTS = 0.78, 0.9  # of the tiles' rows that must be wanted
MOST_ROWS, FEWEST_STEPS = 384, 128  # for a matmul in parts


class Tiling(NamedTuple):
    fill: float
    columns: int
    split_k: int
    blocks: int
    rounds: int


@functools.cache
def kernels(dtype: torch.dtype, stored: torch.dtype) -> dict[int, Kernel]:
    def kernel(sums: int) -> Kernel:
        constants = types(dtype, stored) | {"COLUMNS": sums, **wgmma("MULTIPLY", stored, "sum", 2 * sums)}
        return Kernel("tiled_matmul", 384, (ROWS + 2 * sums) * STEP_BYTES, constants)

    return {columns: kernel(columns) for columns in COLUMNS}


def tiling(rows: int, width: int, pairs: int, columns: int, parts: int) -> Tiling:
    """For so many pairs of multiprocessors."""
    down, across = -(-rows // ROWS), -(-width // columns)
    jobs = parts * (down * -(-across // 2) if down % 2 else down // 2 * across)
    rounds = -(-jobs // pairs)
    return Tiling(parts * down * width / (rounds * pairs * 2 * columns), columns, parts, 2 * min(jobs, pairs), rounds)


@functools.lru_cache(4096)
def _best(rows: int, width: int, pairs: int, steps: int, gated: bool) -> Tiling | None:
    if rows < ROWS or width < COLUMNS[-1] or width % 4:
        return None
    down = -(-rows // ROWS)  # two tiles' rows take as long as reading the weights does, however few are wanted
    if down > 2 and rows < down * ROWS * (LEAST_GATED if gated else LEAST_IN_PARTS):
        return None
    options = []
    if gated:  # with the narrowest tiles, L2 cannot keep up
        options = [tiling(rows, width, pairs, columns, 1) for columns in COLUMNS[1:]]
    elif rows <= MOST_ROWS and steps >= FEWEST_STEPS:  # parts pay only if all their tiles run at once
        options = [each for way in product(COLUMNS, PARTS) if (each := tiling(rows, width, pairs, *way)).rounds == 1]
    best = max(options, key=lambda each: each.fill * each.columns / (each.columns + 8), default=None)  # wide load less
    return best if best and best.fill >= LEAST_FILL else None


class TiledMatmul:
    def __init__(self, dtype: torch.dtype, weight: Tensor, scales: Tensor | None = None) -> None:
        """In FP8, each row of `weight` has one of the `scales`."""
        self._dtype, self._weight, self._scales, self._width = dtype, weight, scales, len(weight) // 2
        self._steps = -(-weight.shape[1] * weight.element_size() // STEP_BYTES)
        self._kernels, self._pairs = kernels(dtype, weight.dtype), processors(weight.device) // 2

    def tiling_for(self, x: Tensor, gated: bool) -> Tiling | None:
        """None if x is better left to cuBLAS."""
        fits = x.dtype == self._weight.dtype and len(self._weight) % 2 == 0
        return _best(len(x), self._width, self._pairs, self._steps, gated) if fits else None

    def __call__(self, x: Tensor, tiling: Tiling, gated: bool, scales: Tensor | None = None) -> Tensor:
        """silu_mul(x @ weight.T), or else [parts, rows, outputs] whose sum is x @ weight.T.

        x is of the weights' type, and its rows have a multiple of 16 bytes.
        """
        x, rows, width = x.contiguous(), len(x), self._width
        maps = tensor_map(x, ROWS // 2), tensor_map(self._weight, tiling.columns)
        out = x.new_empty((rows, width) if gated else (tiling.split_k, rows, 2 * width), dtype=self._dtype)
        for kernel in self._kernels.values():  # in the warm-up, and not when a step first needs one
            kernel.load()
        task = (rows, width, self._steps, tiling.split_k, gated)
        self._kernels[tiling.columns](tiling.blocks, *maps, out, scales, self._scales, *task)
        return out
