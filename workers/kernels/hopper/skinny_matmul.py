"""Matmuls of a few rows, by csrc/skinny_matmul.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import Kernel, processors, types
from vattn.workers.kernels.hopper.operands import tensor_map

ROWS = (2, 8, 16)  # a kernel for each; cuBLAS is as quick from about twice the last
MAX_SKINNY_ROWS = ROWS[-1]
PIECE = 1024  # columns in a stage
WARPS = 8  # that multiply
ROOM, FEWEST_STAGES = 156 << 10, 3  # more stages are no quicker


class DeferredNorm(NamedTuple):
    """The arguments of `rms_norm`, in place of its result."""

    x: Tensor
    weight: Tensor
    eps: float


@functools.cache
def kernels(dtype: torch.dtype, stored: torch.dtype) -> dict[int, Kernel]:
    def kernel(rows: int) -> Kernel:
        constants = types(dtype, stored) | {"ROWS": rows, "PIECE": PIECE * stored.itemsize, "WARPS": WARPS}
        stage = (16 * stored.itemsize + 2 * rows + 2) * PIECE
        return Kernel("skinny_matmul", 32 * WARPS + 32, stage, constants, max(ROOM, FEWEST_STAGES * stage))

    return {rows: kernel(rows) for rows in ROWS}


class SkinnyMatmul:
    def __init__(self, dtype: torch.dtype, weight: Tensor, scales: Tensor | None = None) -> None:
        """`dtype` is x's. A row of `weight` has a multiple of 64 bytes, and in FP8 one of the `scales`."""
        self._weight, self._scales, self._kernels = weight, scales, kernels(dtype, weight.dtype)

    def __call__(self, given: Tensor | DeferredNorm, gated: bool = False, residual: Tensor | None = None) -> Tensor:
        """x @ weight.T, perhaps put through `silu_mul` or added `residual` a tensor."""
        x, norm, eps = given if isinstance(given, DeferredNorm) else (given, None, 0)
        x, weight, size = x.contiguous(), self._weight, self._weight.element_size()
        rows, width, tiles = len(x), len(weight) // (1 + gated), -(-len(weight) // 16)
        out = x.new_empty(rows, width) if residual is None else residual
        blocks = -(-tiles // -(-tiles // processors(x.device)))  # the fewest that are as quick
        inputs, weights = tensor_map(x, rows, 2 * PIECE), tensor_map(weight, 8, size * PIECE)
        maps = inputs, weights, inputs if norm is None else tensor_map(norm[None], 1, 2 * PIECE)
        task = (rows, width, size * weight.shape[1], norm is not None, gated, residual is not None, float(eps))
        kernel = next(kernel for most, kernel in self._kernels.items() if rows <= most)
        kernel(blocks, *maps, self._scales, out, *task)
        return out
