"""Launches csrc/decode.cu, which does the work of Triton's `split_kv_kernel` faster on Hopper."""

import functools
from enum import IntEnum

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import PTX_TYPES, Kernel, dtype_macros
from vattn.workers.kernels.hopper.operands import SWIZZLE_BYTES, token_map

TILE = 16  # tokens


class Waits(IntEnum):
    """What must wait for the kernels before this one. csrc/decode.cu has the same enum, and explains it."""

    LAST_TOKENS = 0
    ALL = 1
    NOTHING = 2


def supports(heads: int, dtype: torch.dtype, keys: Tensor) -> bool:
    """A token's heads must be large enough to read efficiently, and small enough for three tiles to fit an SM."""
    kv_heads, dim = keys.shape[2:]
    fits = 1024 <= kv_heads * dim * keys.element_size() <= 2048 and kv_heads <= 16
    return fits and dim in (64, 128, 256) and heads <= 8 * kv_heads and dtype in PTX_TYPES


@functools.cache
def _kernel(
    dtype: torch.dtype,
    stored: torch.dtype,
    heads: int,
    tokens: int,
    kv_heads: int,
    dim: int,
    scale: float,
    adjusts_scores: bool,
) -> Kernel:
    macros = dtype_macros(dtype, stored) | {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "SCALE": f"{scale}f"}
    stage_bytes = TILE * (2 * kv_heads * dim * stored.itemsize + SWIZZLE_BYTES)
    return Kernel(
        "decode",
        32 * kv_heads + 32,
        stage_bytes,
        macros | {"SLOT_TOKENS": tokens, "ADJUSTS_SCORES": int(adjusts_scores)},
    )


class DecodeAttention:
    def __init__(self, heads: int, dtype: torch.dtype, keys: Tensor, scale: float, adjusts_scores: bool) -> None:
        """`dtype` is the queries', and `scale` is for the scores, as exponents of 2."""
        self._kernel = _kernel(dtype, keys.dtype, heads, *keys.shape[1:], scale, adjusts_scores)
        self._token_bytes = keys.shape[2:].numel() * keys.element_size()

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        results: tuple[Tensor, Tensor, Tensor],
        partition_starts: Tensor,
        segments: Tensor,
        waits: Waits,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> None:
        """As `SplitKvDecode`, before its merge. `results` are partial_out, partial_lse and the output."""
        size = self._token_bytes
        adjacent = values.data_ptr() == keys.data_ptr() + size  # as in the interleaved layout
        maps = token_map(keys, 2 * size if adjacent else size), token_map(values, size)
        tables, scores = (partition_starts, segments, waits), (sinks, float(softcap or 0))
        self._kernel(len(partition_starts) - 1, *maps, adjacent, q, *results, *tables, *scores)
