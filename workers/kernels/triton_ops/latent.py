"""Latent attention's RoPE and norm, fused with the write into the cache."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.norm import normalized
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options


@triton.jit
def _rotated(
    source: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of the rows that begin at `source`."""
    d = tl.arange(0, cos.shape[1])[None, :]
    x1 = tl.load(source + (2 * d if INTERLEAVED else d), mask).to(tl.float32)
    x2 = tl.load(source + (2 * d + 1 if INTERLEAVED else d + HALF), mask).to(tl.float32)
    return x1 * cos - x2 * sin, x2 * cos + x1 * sin


@triton.jit
def _latent_rope_and_cache_kernel(
    q: tl.tensor,  # [tokens, HEADS, ROPE_DIM], whose heads are Q_STRIDE apart
    kv: tl.tensor,  # [tokens, RANK + ROPE_DIM], whose tokens are KV_STRIDE apart
    norm: tl.tensor,
    rope: tl.tensor,  # [positions, ROPE_DIM]: the cosines, then the sines
    req_ids: tl.tensor,
    positions: tl.tensor,
    key_address: tl.int64,
    out: tl.tensor,  # [tokens, HEADS, ROPE_DIM], whose heads are OUT_STRIDE apart
    eps: float,
    q_scale: float,
    Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    req_id, position = tl.load(req_ids + token).to(tl.int64), tl.load(positions + token).to(tl.int64)
    half: tl.constexpr = ROPE_DIM // 2
    head, d = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    angles = rope + position * ROPE_DIM + d
    cos, sin = tl.load(angles, d < half), tl.load(angles + half, d < half)

    row, mask = token * HEADS + head, (head < HEADS) & (d < half)
    q1, q2 = _rotated(q + row * Q_STRIDE, mask, cos, sin, half, INTERLEAVED)
    tl.store(out + row * OUT_STRIDE + d, q1 * q_scale, mask)
    tl.store(out + row * OUT_STRIDE + half + d, q2 * q_scale, mask)
    if req_id >= 0:  # the padding rows of a CUDA graph have no slot
        key = cache_pointer(key_address, out, ROPE_DIM + RANK, False) + (req_id * SLOT_TOKENS + position) * TOKEN_STRIDE
        k1, k2 = _rotated(kv + token * KV_STRIDE + RANK, d < half, cos, sin, half, INTERLEAVED)
        tl.store(key + d, k1, d < half)
        tl.store(key + half + d, k2, d < half)
        r = tl.arange(0, BLOCK_RANK)
        latent = tl.load(kv + token * KV_STRIDE + r, r < RANK, 0.0).to(tl.float32)
        latent = normalized(latent, eps, RANK) * tl.load(norm + r, r < RANK).to(tl.float32)
        tl.store(key + ROPE_DIM + r, latent, r < RANK)


def latent_rope_and_cache(
    q: Tensor,
    kv: Tensor,
    norm: Tensor,
    eps: float,
    rope: Tensor,
    interleaved: bool,
    req_ids: Tensor,
    positions: Tensor,
    keys: Tensor,
    out: Tensor,
    q_scale: float,
) -> None:
    tokens, heads, rope_dim = q.shape
    _latent_rope_and_cache_kernel[(tokens,)](
        q,
        kv,
        norm,
        rope,
        req_ids,
        positions,
        keys.data_ptr(),
        out,
        eps,
        q_scale,
        Q_STRIDE=q.stride(1),
        KV_STRIDE=kv.stride(0),
        OUT_STRIDE=out.stride(1),
        SLOT_TOKENS=keys.shape[1],
        TOKEN_STRIDE=keys.stride(1),
        HEADS=heads,
        RANK=len(norm),
        ROPE_DIM=rope_dim,
        INTERLEAVED=interleaved,
        BLOCK_HEADS=triton.next_power_of_2(heads),
        BLOCK_HALF=triton.next_power_of_2(rope_dim // 2),
        BLOCK_RANK=triton.next_power_of_2(len(norm)),
        **pdl_options(q.device),
    )
