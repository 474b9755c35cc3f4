"""Launches csrc/skinny_matmul.cu: matmuls of up to 16 rows, whose time all goes to reading the weights."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import Kernel, dtype_macros, num_sms
from vattn.workers.kernels.hopper.operands import gating, tensor_map

ROW_LIMITS = (2, 8, 16)  # a kernel is compiled for each; each block fetches all of x, so more rows are slow
MAX_SKINNY_ROWS = ROW_LIMITS[-1]
TILE_K = 1024  # columns in a pipeline stage
CONSUMER_WARPS = 8
SHARED_BYTES = 156 << 10  # for the stages; more of them are no faster
MIN_STAGES = 3


class DeferredNorm(NamedTuple):
    """The arguments of `rms_norm`, passed in place of its result so that the matmul applies the norm itself."""

    x: Tensor
    weight: Tensor
    eps: float


def build_kernel(dtype: torch.dtype, stored: torch.dtype, rows: int, k_bytes: int, max_choices: int = 0) -> Kernel:
    macros = dtype_macros(dtype, stored)
    macros |= {"MAX_ROWS": rows, "K_BYTES": k_bytes, "CONSUMER_WARPS": CONSUMER_WARPS, "MAX_CHOICES": max_choices}
    stage_bytes = 16 * k_bytes + (rows + 1) * k_bytes * 2 // stored.itemsize  # the weights, x, and the norm's weight
    shared_bytes = max(SHARED_BYTES, MIN_STAGES * stage_bytes)
    return Kernel("skinny_matmul", 32 * CONSUMER_WARPS + 32, stage_bytes, macros, shared_bytes)


@functools.cache
def _kernels(dtype: torch.dtype, stored: torch.dtype) -> dict[int, Kernel]:
    return {rows: build_kernel(dtype, stored, rows, TILE_K * stored.itemsize) for rows in ROW_LIMITS}


def fewest_blocks(tiles: int, sms: int) -> int:
    """The fewest blocks that need no more waves than one on each SM would."""
    waves = -(-tiles // sms)
    return -(-tiles // waves)


def blocks_for(weight_rows: int, device: torch.device) -> int:
    return fewest_blocks(-(-weight_rows // 16), num_sms(device))


class SkinnyMatmul:
    def __init__(
        self, dtype: torch.dtype, weight: Tensor, scales: Tensor | None = None, bias: Tensor | None = None
    ) -> None:
        """`dtype` is x's. A row of `weight` must be a multiple of 64 bytes. In FP8, `scales` has one for each row."""
        self._weight, self._scales, self._bias, self._kernels = weight, scales, bias, _kernels(dtype, weight.dtype)

    def __call__(
        self, x: Tensor | DeferredNorm, gated: bool = False, residual: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        """x @ weight.T + bias, put through `silu_mul` or `gelu_mul` if `gated`, or added in place to `residual`."""
        x, norm_weight, eps = x if isinstance(x, DeferredNorm) else (x, None, 0)
        x, weight, element_size = x.contiguous(), self._weight, self._weight.element_size()
        rows, width = len(x), len(weight) // (1 + gated)
        out = x.new_empty(rows, width) if residual is None else residual
        x_map, weight_map = tensor_map(x, rows, 2 * TILE_K), tensor_map(weight, 8, element_size * TILE_K)
        norm_map = x_map if norm_weight is None else tensor_map(norm_weight[None], 1, 2 * TILE_K)
        shape = (rows, width, element_size * weight.shape[1])
        fusions = (norm_weight is not None, gating(gated, gelu), residual is not None, float(eps))
        kernel = next(kernel for max_rows, kernel in self._kernels.items() if rows <= max_rows)
        operands, no_experts = (x_map, weight_map, norm_map, self._scales, self._bias, out), (None, 0, 0)
        kernel(blocks_for(len(weight), x.device), *operands, *shape, *fusions, *no_experts)
        return out
