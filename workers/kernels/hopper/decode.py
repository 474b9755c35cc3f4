"""Launches csrc/decode.cu, which does the work of Triton's `split_kv_kernel` faster on Hopper."""

import functools
from enum import IntEnum

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import PTX_TYPES, Kernel, dtype_macros
from vattn.workers.kernels.hopper.operands import SWIZZLE_BYTES, token_map

TILE = 16  # tokens
MAX_TOKEN_BYTES = 2048  # of K, in one block. With more, three tiles would not fit an SM.


class Waits(IntEnum):
    """What must wait for the kernels before this one. csrc/segments.cuh has the same enum, and explains it."""

    LAST_TOKENS = 0
    ALL = 1
    NOTHING = 2


def supports(heads: int, dtype: torch.dtype, keys: Tensor, max_run: int = 1) -> bool:
    """A token's heads must be large enough to read efficiently, and must divide evenly among the blocks.

    The registers hold 8 queries for each KV head, or 16 of drafts if a block has at most 8 KV heads of up to 128.
    """
    (kv_heads, dim), parts = keys.shape[2:], _parts(keys)
    max_queries = 16 if max_run > 1 and dim <= 128 and kv_heads <= 8 * parts else 8
    fits = kv_heads * dim * keys.element_size() >= 1024 and kv_heads % parts == 0 and kv_heads <= 16 * parts
    fits &= parts <= 4 and dim in (64, 128, 256) and dtype in PTX_TYPES
    return fits and max_run * heads <= max_queries * kv_heads


def _parts(keys: Tensor) -> int:
    """How many blocks share a token's KV heads."""
    return -(-keys.shape[2:].numel() * keys.element_size() // MAX_TOKEN_BYTES)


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
    parts: int = 1,
    max_run: int = 1,
) -> Kernel:
    macros = dtype_macros(dtype, stored) | {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "SCALE": f"{scale}f"}
    stage_bytes = TILE * (2 * kv_heads // parts * dim * stored.itemsize + SWIZZLE_BYTES)
    return Kernel(
        "decode",
        32 * kv_heads // parts + 32,
        stage_bytes,
        macros | {"PARTS": parts, "MAX_RUN": max_run, "SLOT_TOKENS": tokens, "ADJUSTS_SCORES": int(adjusts_scores)},
    )


class DecodeAttention:
    def __init__(
        self, heads: int, dtype: torch.dtype, keys: Tensor, scale: float, adjusts_scores: bool, max_run: int = 1
    ) -> None:
        """`dtype` is the queries', and `scale` is for the scores, as exponents of 2. `max_run` is for drafts."""
        self.parts = _parts(keys)  # the blocks for each partition
        self._kernel = _kernel(dtype, keys.dtype, heads, *keys.shape[1:], scale, adjusts_scores, self.parts, max_run)
        self._part_bytes = keys.shape[2:].numel() * keys.element_size() // self.parts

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
        size, parts = self._part_bytes, self.parts
        adjacent = values.data_ptr() == keys.data_ptr() + size  # as in the interleaved layout, with one part
        maps = token_map(keys, 2 * size if adjacent else size, parts), token_map(values, size, parts)
        tables, scores = (partition_starts, segments, waits), (sinks, float(softcap or 0))
        self._kernel((len(partition_starts) - 1) * parts, *maps, adjacent, q, *results, *tables, *scores)
