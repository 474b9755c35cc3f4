"""Decode attention over a request's own tokens, by csrc/decode.cu."""

import functools
from enum import IntEnum

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import PTX, Kernel, types
from vattn.workers.kernels.hopper.operands import SWIZZLED, token_map

TILE = 16  # tokens


class Waits(IntEnum):
    """As in the kernel."""

    LAST_TOKENS = 0
    ALL = 1
    NOTHING = 2


def supports(heads: int, dtype: torch.dtype, keys: Tensor) -> bool:
    """A token's heads must make a long read, and at least three tiles of them must fit a multiprocessor."""
    kv_heads, dim = keys.shape[2:]
    fits = 1024 <= kv_heads * dim * keys.element_size() <= 2048 and kv_heads <= 16
    return fits and dim in (64, 128) and heads <= 8 * kv_heads and dtype in PTX


@functools.cache
def _kernel(
    dtype: torch.dtype, stored: torch.dtype, heads: int, tokens: int, kv_heads: int, dim: int, scale: float
) -> Kernel:
    constants = types(dtype, stored) | {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "SCALE": f"{scale}f"}
    stage_bytes = TILE * (2 * kv_heads * dim * stored.itemsize + SWIZZLED)
    return Kernel("decode", 32 * kv_heads + 32, stage_bytes, constants | {"SLOT": tokens})


class DecodeAttention:
    def __init__(self, heads: int, dtype: torch.dtype, keys: Tensor, scale: float) -> None:
        """`dtype` is the queries', and `scale` is for the scores, as exponents of 2."""
        self._kernel = _kernel(dtype, keys.dtype, heads, *keys.shape[1:], scale)
        self._plane_bytes = keys.shape[2:].numel() * keys.element_size()

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        results: tuple[Tensor, Tensor, Tensor],
        tables: dict[str, Tensor],
        fresh: bool,
    ) -> None:
        """As `SplitKvDecode`, before its merge. `results` are the parts, their sums, and the output."""
        size, lanes = self._plane_bytes, tables["lanes"]
        together = values.data_ptr() == keys.data_ptr() + size  # as in the interleaved layout
        maps = token_map(keys, 2 * size if together else size), token_map(values, size)
        waits = Waits.NOTHING if "spare" in tables else Waits.ALL if fresh else Waits.LAST_TOKENS
        self._kernel(len(lanes) - 1, *maps, together, q, *results, lanes, tables["segments"], waits)
