"""Rotary position embedding, fused with the write of K and V into the cache."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options


@triton.jit
def _rope_and_cache(
    qkv: tl.tensor,
    rope: tl.tensor,
    req_ids: tl.tensor,
    positions: tl.tensor,
    key_address: tl.int64,
    value_address: tl.int64,
    q: tl.tensor,
    SLOT_TOKENS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    FP8: tl.constexpr,  # the cache is; a store into it saturates
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    req_id, position = tl.load(req_ids + token).to(tl.int64), tl.load(positions + token).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]  # Q's heads, then K's, then V's
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    half: tl.constexpr = DIM // 2
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < half)
    at = head * DIM + pair
    source = qkv + token * (HEADS + 2 * KV_HEADS) * DIM + at
    low, high = tl.load(source, inside).to(tl.float32), tl.load(source + half, inside).to(tl.float32)
    cos = tl.load(rope + position * DIM + pair, pair < half)
    sin = tl.load(rope + position * DIM + half + pair, pair < half)
    new_low, new_high = low * cos - high * sin, high * cos + low * sin

    is_q = inside & (head < HEADS)
    tl.store(q + token * HEADS * DIM + at, new_low, is_q)
    tl.store(q + token * HEADS * DIM + at + half, new_high, is_q)
    if req_id >= 0:  # a graph's padding rows have no slot
        keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
        cached = (req_id * SLOT_TOKENS + position) * STRIDE + at - HEADS * DIM
        is_k, is_v = inside & (head >= HEADS) & (head < HEADS + KV_HEADS), inside & (head >= HEADS + KV_HEADS)
        tl.store(keys + cached, new_low, is_k)
        tl.store(keys + cached + half, new_high, is_k)
        tl.store(values + cached - KV_HEADS * DIM, low, is_v)
        tl.store(values + cached - KV_HEADS * DIM + half, high, is_v)


def rope_and_cache(
    qkv: Tensor, rope: Tensor, req_ids: Tensor, positions: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    _, slot_tokens, kv_heads, dim = keys.shape
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // dim
    q = qkv.new_empty(tokens, all_heads - 2 * kv_heads, dim)
    shape = (slot_tokens, keys.stride(1), q.shape[1], kv_heads, dim, 16, triton.next_power_of_2(dim // 2))
    cache = keys.data_ptr(), values.data_ptr()
    _rope_and_cache[(tokens, triton.cdiv(all_heads, 16))](
        qkv, rope, req_ids, positions, *cache, q, *shape, keys.element_size() == 1, **pdl_options(q.device)
    )
    return q
