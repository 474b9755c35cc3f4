"""Rotary position embedding, fused with the write of K and V into the cache."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

BLOCK_HEADS = 16  # heads for each program


@triton.jit
def _rope_and_cache_kernel(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, DIM]
    rope: tl.tensor,  # [positions, DIM]: the cosines, then the sines
    req_ids: tl.tensor,
    positions: tl.tensor,
    key_address: tl.int64,
    value_address: tl.int64,
    q: tl.tensor,  # the output, [tokens, HEADS, DIM]
    SLOT_TOKENS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    FP8: tl.constexpr,  # whether the cache is in FP8; stores into it then saturate
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    req_id, position = tl.load(req_ids + token).to(tl.int64), tl.load(positions + token).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]  # Q's heads, then K's, then V's
    d = tl.arange(0, BLOCK_HALF)[None, :]  # dimension d is rotated with dimension d + half
    half: tl.constexpr = DIM // 2
    mask = (head < HEADS + 2 * KV_HEADS) & (d < half)
    offsets = head * DIM + d
    source = qkv + token * (HEADS + 2 * KV_HEADS) * DIM + offsets
    x1, x2 = tl.load(source, mask).to(tl.float32), tl.load(source + half, mask).to(tl.float32)
    cos = tl.load(rope + position * DIM + d, d < half)
    sin = tl.load(rope + position * DIM + half + d, d < half)
    rotated1, rotated2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin

    is_q = mask & (head < HEADS)
    tl.store(q + token * HEADS * DIM + offsets, rotated1, is_q)
    tl.store(q + token * HEADS * DIM + offsets + half, rotated2, is_q)
    if req_id >= 0:  # the padding rows of a CUDA graph have no slot
        keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
        cache_offsets = (req_id * SLOT_TOKENS + position) * TOKEN_STRIDE + offsets - HEADS * DIM
        is_k, is_v = mask & (head >= HEADS) & (head < HEADS + KV_HEADS), mask & (head >= HEADS + KV_HEADS)
        tl.store(keys + cache_offsets, rotated1, is_k)
        tl.store(keys + cache_offsets + half, rotated2, is_k)
        tl.store(values + cache_offsets - KV_HEADS * DIM, x1, is_v)
        tl.store(values + cache_offsets - KV_HEADS * DIM + half, x2, is_v)


def rope_and_cache(
    qkv: Tensor, rope: Tensor, req_ids: Tensor, positions: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    _, slot_tokens, kv_heads, dim = keys.shape
    tokens, qkv_heads = qkv.shape[0], qkv.shape[1] // dim
    q = qkv.new_empty(tokens, qkv_heads - 2 * kv_heads, dim)
    _rope_and_cache_kernel[(tokens, triton.cdiv(qkv_heads, BLOCK_HEADS))](
        qkv,
        rope,
        req_ids,
        positions,
        keys.data_ptr(),
        values.data_ptr(),
        q,
        SLOT_TOKENS=slot_tokens,
        TOKEN_STRIDE=keys.stride(1),
        HEADS=q.shape[1],
        KV_HEADS=kv_heads,
        DIM=dim,
        BLOCK_HEADS=BLOCK_HEADS,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        FP8=keys.element_size() == 1,
        **pdl_options(q.device),
    )
    return q
