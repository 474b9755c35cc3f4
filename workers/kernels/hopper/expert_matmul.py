"""Launches csrc/expert_matmul.cu: the experts' matmuls in 16 bits, for pairs that are sorted by expert."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import MAX_SHARED_BYTES, PTX_TYPES, Kernel, dtype_macros, num_sms
from vattn.workers.kernels.hopper.operands import SWIZZLE_BYTES, groups_map, wgmma_macro_by_rows

ACTIVATIONS = ("silu", "gelu")
MAX_EXPERTS = 768
MAX_X_BYTES = 1 << 32  # the kernel finds x's rows by 32-bit offsets


class ExpertTile(NamedTuple):
    max_rows: int  # pairs; a multiple of 16
    mmas: int  # 1 or 2; the tile has 128 rows of the weights for each


def supports(down: Tensor, pairs: int) -> bool:
    """`down` is [experts, width, inner]."""
    experts, width, inner = down.shape
    whole_panels = width % 64 == inner % 64 == 0 and down.element_size() == 2 and down.dtype in PTX_TYPES
    fits = experts <= MAX_EXPERTS and 2 * pairs * max(width, inner) <= MAX_X_BYTES
    return whole_panels and fits and width >= 256 and inner >= 128


@functools.cache
def kernel_for(dtype: torch.dtype, tile: ExpertTile, activation: str | None) -> Kernel:
    macros = dtype_macros(dtype, dtype) | wgmma_macro_by_rows(dtype, range(16, tile.max_rows + 1, 16))
    macros |= {"GATED": int(bool(activation)), "ACTIVATE": f"{activation or 'silu'}_mul"}
    macros |= {"MAX_ROWS": tile.max_rows, "MMAS": tile.mmas, "MAX_EXPERTS": MAX_EXPERTS}
    stage_bytes = (128 * tile.mmas + tile.max_rows) * SWIZZLE_BYTES
    return Kernel("expert_matmul", 384, stage_bytes, macros, MAX_SHARED_BYTES - 4 * MAX_EXPERTS)


def expert_matmul(
    x: Tensor, weight: Tensor, ranges: Tensor, tokens: Tensor, tile: ExpertTile, activation: str | None = None
) -> Tensor:
    """A row for each pair. `ranges` has each expert's first pair and their number, and `tokens` has each pair's token.

    The first matmul has one of the ACTIVATIONS, and its x has a row for each token. The second must be launched
    straight after it, with its result as x.
    """
    (experts, channels, inputs), gated = weight.shape, bool(activation)
    width, run = (channels // 2, tile.mmas) if gated else (channels, 2 * tile.mmas)
    k_steps = inputs * weight.element_size() // SWIZZLE_BYTES
    out = x.new_empty(len(tokens), width)
    maps = (groups_map(weight.flatten(0, 1), warps, 1, width if gated else 1, run) for warps in (8, 4))
    kernel = kernel_for(x.dtype, tile, activation)
    kernel(num_sms(x.device), *maps, x.contiguous(), tokens, ranges, out, experts, width, k_steps)
    return out
