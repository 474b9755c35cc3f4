"""Rotary position embedding, fused with the write of K and V into the cache, and with any norms of the heads."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.norm_operands import NormedQkv
from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

BLOCK_ELEMENTS = 2048  # of a token's heads, for each program


@triton.jit
def _rope_and_cache_kernel(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, DIM], whose tokens are QKV_STRIDE apart
    rope: tl.tensor,  # [positions, ROTARY_DIM]: the cosines, then the sines
    req_ids: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,  # the tokens' rows of `rope`; usually the same tensor as `positions`
    key_address: tl.int64,
    value_address: tl.int64,
    q: tl.tensor,  # the output, [tokens, HEADS, DIM]
    scales: tl.tensor,  # [NORMED_HEADS, DIM], or None
    eps: float,
    NORMED_HEADS: tl.constexpr,  # how many of the first heads have a norm
    QKV_STRIDE: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,  # how many of a head's first dimensions are rotated
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    FP8: tl.constexpr,  # whether the cache is in FP8; stores into it then saturate
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    req_id, position = tl.load(req_ids + token).to(tl.int64), tl.load(positions + token).to(tl.int64)
    angles = rope + tl.load(rope_positions + token).to(tl.int64) * ROTARY_DIM
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]  # Q's heads, then K's, then V's
    d = tl.arange(0, BLOCK_HALF)[None, :]  # the pairs of dimensions that are rotated together
    half: tl.constexpr = DIM // 2
    rotary_half: tl.constexpr = ROTARY_DIM // 2
    is_rotated = d < rotary_half
    first, second = d, d + rotary_half
    if ROTARY_DIM < DIM:  # the other dimensions are paired too, and rotated by an angle of zero
        first, second = tl.where(is_rotated, first, d + rotary_half), tl.where(is_rotated, second, d + half)
    mask = (head < HEADS + 2 * KV_HEADS) & (d < half)
    offsets = head * DIM
    source = qkv + token * QKV_STRIDE + offsets
    x1, x2 = tl.load(source + first, mask, 0.0).to(tl.float32), tl.load(source + second, mask, 0.0).to(tl.float32)
    cos = tl.load(angles + d, is_rotated, 1.0)
    sin = tl.load(angles + rotary_half + d, is_rotated, 0.0)
    if NORMED_HEADS:
        has_norm = mask & (head < NORMED_HEADS)
        scale1, scale2 = (
            tl.load(scales + offsets + first, has_norm, 1.0),
            tl.load(scales + offsets + second, has_norm, 1.0),
        )
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / DIM + eps)
        inverse_rms = tl.where(head < NORMED_HEADS, inverse_rms, 1.0)
        x1, x2 = x1 * inverse_rms * scale1, x2 * inverse_rms * scale2
    rotated1, rotated2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin

    is_q = mask & (head < HEADS)
    tl.store(q + token * HEADS * DIM + offsets + first, rotated1, is_q)
    tl.store(q + token * HEADS * DIM + offsets + second, rotated2, is_q)
    if req_id >= 0:  # the padding rows of a CUDA graph have no slot
        keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
        cache_offsets = (req_id * SLOT_TOKENS + position) * TOKEN_STRIDE + offsets - HEADS * DIM
        is_k, is_v = mask & (head >= HEADS) & (head < HEADS + KV_HEADS), mask & (head >= HEADS + KV_HEADS)
        tl.store(keys + cache_offsets + first, rotated1, is_k)
        tl.store(keys + cache_offsets + second, rotated2, is_k)
        tl.store(values + cache_offsets - KV_HEADS * DIM + first, x1, is_v)
        tl.store(values + cache_offsets - KV_HEADS * DIM + second, x2, is_v)


def rope_and_cache(
    qkv: Tensor | NormedQkv,
    rope: Tensor,
    req_ids: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    rope_positions: Tensor | None = None,
) -> Tensor:
    qkv, scales, eps = qkv if isinstance(qkv, NormedQkv) else (qkv, None, 0)
    _, slot_tokens, kv_heads, dim = keys.shape
    block_heads = min(16, triton.cdiv(BLOCK_ELEMENTS, triton.next_power_of_2(dim)))
    tokens, qkv_heads = qkv.shape[0], qkv.shape[1] // dim
    q = qkv.new_empty(tokens, qkv_heads - 2 * kv_heads, dim)
    _rope_and_cache_kernel[(tokens, triton.cdiv(qkv_heads, block_heads))](
        qkv,
        rope,
        req_ids,
        positions,
        positions if rope_positions is None else rope_positions,
        keys.data_ptr() or q.data_ptr(),  # a tensor of no heads has no address
        values.data_ptr() or q.data_ptr(),
        q,
        scales,
        float(eps),
        NORMED_HEADS=0 if scales is None else len(scales),
        QKV_STRIDE=qkv.stride(0),
        SLOT_TOKENS=slot_tokens,
        TOKEN_STRIDE=keys.stride(1),
        HEADS=q.shape[1],
        KV_HEADS=kv_heads,
        DIM=dim,
        ROTARY_DIM=rope.shape[1],
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        FP8=keys.element_size() == 1,
        **pdl_options(q.device),
    )
    return q
