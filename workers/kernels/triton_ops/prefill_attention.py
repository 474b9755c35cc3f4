"""Causal attention for requests with any number of queries, as in FlashAttention-2. Its tiles have not been tuned.

A *row* is one query of one head. The rows of the heads that share a KV head are numbered token by token, and a program
takes a block of them, so it reads K and V once for all those heads. No load reaches past a request's last token or
before its window. decode_attention.py explains the constants that the two have in common.
"""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.decode_attention import LOG2_E, capped
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

# By the widest head: a block's rows, a tile's tokens, the warps and the stages. The second table needs under 100 KB.
HOPPER_TILES = {64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 3), 512: (64, 32, 8, 2)}
OTHER_TILES = {64: (128, 64, 4, 3), 128: (128, 32, 8, 3), 256: (64, 32, 4, 2), 512: (32, 16, 8, 2)}


# A step's tables are slices of one buffer, so their alignment varies.
@triton.jit(do_not_specialize=["num_spans", "cu_seqlens_q", "cu_seqlens_k", "seqused_k"])
def _prefill_attention_kernel(
    q: tl.tensor,  # [tokens, heads, ROPE_DIM + DIM]
    key_address: tl.int64,
    value_address: tl.int64,
    sinks: tl.tensor,  # [heads], or None
    out: tl.tensor,  # [tokens, heads, DIM]
    cu_seqlens_q: tl.tensor,  # this and the next two are as in `Spans`
    cu_seqlens_k: tl.tensor,
    seqused_k: tl.tensor,
    num_spans: tl.int32,
    token_stride: tl.int32,  # it is not a constant, since the heads vary in latent attention's expanded form
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 for none
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # rows
    BLOCK_N: tl.constexpr,  # tokens
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (blocks, KV heads). A span's blocks begin at its first row // BLOCK_M, plus the spans before it."""
    pdl_launch_and_wait(USE_PDL)
    block, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # the longest first
    span, end_span = num_spans * 0, num_spans
    while end_span - span > 1:
        middle = (span + end_span) // 2
        has_begun = tl.load(cu_seqlens_q + middle) * GROUP // BLOCK_M + middle <= block
        span, end_span = tl.where(has_begun, middle, span), tl.where(has_begun, end_span, middle)
    first_query = tl.load(cu_seqlens_q + span)
    count, length = tl.load(cu_seqlens_q + span + 1) - first_query, tl.load(seqused_k + span)
    first_row = (block - first_query * GROUP // BLOCK_M - span) * BLOCK_M
    if first_row < count * GROUP:
        row, d, token = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, BLOCK_N)
        query, head = tl.minimum(row // GROUP, count - 1), kv_head * GROUP + row % GROUP
        heads = tl.num_programs(1) * GROUP
        place, position = ((first_query + query).to(tl.int64) * heads + head)[:, None], length - count + query
        queries = tl.load(q + place * (ROPE_DIM + DIM) + ROPE_DIM + d, d < DIM, 0.0)
        if ROPE_DIM:
            rope_queries = tl.load(q + place * (ROPE_DIM + DIM) + tl.arange(0, ROPE_DIM)[None, :])
        slot = tl.load(cu_seqlens_k + span).to(tl.int64) * token_stride + kv_head * DIM
        keys = cache_pointer(key_address, q, DIM, False) + slot + token[:, None] * token_stride
        values = cache_pointer(value_address, q, DIM, False) + slot + token[:, None] * token_stride

        # A row may see nothing of its first tile, so its maximum starts at a finite number.
        row_max, row_sum = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        if sinks is not None:
            row_max, row_sum = tl.load(sinks + head) * LOG2_E, row_sum + 1
        acc = tl.zeros([BLOCK_M, BLOCK_DIM], tl.float32)
        first_position, end = tl.min(position), tl.max(position) + 1
        start = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
        for tile_start in range(start, end, BLOCK_N):
            base, exists = tl.cast(tile_start, tl.int64) * token_stride, (token < end - tile_start)[:, None]
            v = tl.load(values + base + d, exists & (d < DIM), 0.0)
            if ROPE_DIM:
                rope_k = tl.load(keys + base + tl.arange(0, ROPE_DIM)[None, :], exists, 0.0)
                scores = tl.dot(queries, tl.trans(v), tl.dot(rope_queries, tl.trans(rope_k)))
            else:
                scores = tl.dot(queries, tl.trans(tl.load(keys + base + d, exists & (d < DIM), 0.0)))
            distance = position[:, None] - (tile_start + token)[None, :]
            is_seen = (distance >= 0) & (distance < WINDOW) if WINDOW else distance >= 0
            scores = tl.where(is_seen, capped(scores, SOFTCAP) * SCALE, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            p, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
            acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
        tl.store(out + place * DIM + d, acc / row_sum[:, None], (row < count * GROUP)[:, None] & (d < DIM))


def prefill(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: tuple[Tensor, Tensor, Tensor],
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`tables` are cu_seqlens_q, cu_seqlens_k and seqused_k. The grid depends only on the tensors' shapes."""
    (tokens, heads, key_dim), (kv_heads, dim), num_spans = q.shape, values.shape[2:], len(tables[2])
    out, block_dim = q.new_empty(tokens, heads, dim), max(triton.next_power_of_2(dim), 16)
    block_m, block_n, warps, stages = (HOPPER_TILES if is_hopper(q.device) else OTHER_TILES)[max(block_dim, 64)]
    _prefill_attention_kernel[(tokens * heads // kv_heads // block_m + num_spans, kv_heads)](
        q.contiguous(),
        keys.data_ptr(),
        values.data_ptr(),
        sinks,
        out,
        *tables,
        num_spans,
        keys.stride(1),
        SCALE=key_dim**-0.5 * LOG2_E.value,
        SOFTCAP=(softcap or 0) * key_dim**0.5,
        WINDOW=window or 0,
        GROUP=heads // kv_heads,
        DIM=dim,
        ROPE_DIM=key_dim - dim,
        BLOCK_DIM=block_dim,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=warps,
        num_stages=stages,
        **pdl_options(q.device),
    )
    return out
