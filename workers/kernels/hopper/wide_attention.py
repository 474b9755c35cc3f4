"""Launches csrc/wide_prefill.cu and csrc/wide_decode.cu: attention with values of 512, which may be latent."""

import functools
import math

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import Kernel, dtype_macros, num_sms
from vattn.workers.kernels.hopper.decode import Waits
from vattn.workers.kernels.hopper.operands import token_groups_map, wgmma_macro
from vattn.workers.kernels.hopper.prefill import NO_WINDOW

DIM = 512  # of a value
ROPE_DIMS = 0, 64  # what a key may have before its value
ROWS = TILE = 64  # the queries and the tokens that a block takes at a time
HANDOVER_BYTES = 128 * 80


def supports(dim: int, rope_dim: int, adjusts_scores: bool) -> bool:
    """`dim` is the values'."""
    return dim == DIM and rope_dim in ROPE_DIMS and not adjusts_scores


def latent_parts(heads: int, max_heads: int) -> int:
    """Among how many blocks latent attention's heads are divided evenly, as if each block had a KV head of its own."""
    return next(n for n in range(1, heads + 1) if heads % n == 0 and heads <= n * max_heads)


@functools.cache
def _kernel(name: str, dtype: torch.dtype, heads: int, kv_heads: int, key_dim: int, slot_tokens: int = 0) -> Kernel:
    macros = dtype_macros(dtype, dtype) | {"HEADS": heads, "KV_HEADS": kv_heads, "ROPE_DIM": key_dim - DIM}
    macros |= {"SLOT_TOKENS": slot_tokens, "SCALE": f"{key_dim**-0.5 * math.log2(math.e)}f"}
    macros |= wgmma_macro("WGMMA_QK", dtype, "scores", TILE)
    macros |= wgmma_macro("WGMMA_PV", dtype, "acc", DIM // 2, a_in_registers=True, transpose_b=True)
    tile_bytes = TILE * key_dim * dtype.itemsize
    return Kernel(name, 384, tile_bytes, macros, other_bytes=tile_bytes + HANDOVER_BYTES)


def _cache(keys: Tensor, values: Tensor) -> tuple[bytes, bytes, Tensor, Tensor, int]:
    """In latent attention, the kernels find the values within the keys."""
    values = values if keys.shape[3] == DIM else keys
    return token_groups_map(keys), token_groups_map(values), keys, values, keys.stride(1) * keys.element_size()


def wide_prefill(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: tuple[Tensor, Tensor, Tensor],
    window: int | None,
    reserve_sms: Tensor | None,
) -> Tensor:
    """The arguments are those of `prefill`. No load reaches past a span's last token."""
    q, out = q.contiguous(), q.new_empty(*q.shape[:2], DIM)
    kernel = _kernel("wide_prefill", q.dtype, q.shape[1], *keys.shape[2:])
    blocks = num_sms(q.device) // 2 * 2  # in clusters of two
    kernel(blocks, *_cache(keys, values), q, out, *tables, reserve_sms, len(tables[2]), window or NO_WINDOW)
    return out


class WideDecode:
    def __init__(self, heads: int, keys: Tensor) -> None:
        _, slot_tokens, kv_heads, key_dim = keys.shape
        if key_dim > DIM:
            kv_heads = latent_parts(heads, ROWS)
        self.parts = kv_heads  # the blocks for each partition
        self.prefix_requests = ROWS // (heads // kv_heads)  # how many requests' queries a block takes at a time
        self._kernel = _kernel("wide_decode", keys.dtype, heads, kv_heads, key_dim, slot_tokens)

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        results: tuple[Tensor, Tensor, Tensor],
        partition_starts: Tensor,
        segments: Tensor,
        waits: Waits,
        shared_prefixes: tuple[Tensor, Tensor] | None,
    ) -> None:
        """As `DecodeAttention`, but with a partial_out of q's type. `shared_prefixes` are the segments and members."""
        prefixes, members = shared_prefixes or (None, None)
        tables = partition_starts, segments, prefixes, 0 if prefixes is None else len(prefixes), members
        self._kernel((len(partition_starts) - 1) * self.parts, *_cache(keys, values), q, *results, *tables, waits)
