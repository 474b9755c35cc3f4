"""What comes before and after latent attention: RoPE, the norm, the write into the cache, and each head's two matrices.

With a few tokens those matmuls are bound by latency. cuBLAS would start only after the kernel before it has ended,
while these kernels have read their weights by then.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels import reference
from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.norm import normalized
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_dependents, pdl_options, pdl_wait

MAX_TOKENS, MAX_INPUTS = 128, 512  # cuBLAS takes larger matmuls
BLOCK_TOKENS, BLOCK_WEIGHTS = 16, 16384  # what one program multiplies


def _matmul_blocks(x: Tensor, outputs: int) -> tuple[int, dict[str, int]]:
    """The programs and the tile for multiplying x, [tokens, heads, inputs]. There are no programs if cuBLAS is to."""
    tokens, heads, inputs = x.shape
    block_inputs = min(max(triton.next_power_of_2(inputs), 16), MAX_INPUTS)
    block_outputs = min(BLOCK_WEIGHTS // block_inputs, 128)
    programs = heads * triton.cdiv(outputs, block_outputs) * triton.cdiv(tokens, BLOCK_TOKENS)
    suits = tokens <= MAX_TOKENS and inputs <= MAX_INPUTS and x.dtype != torch.float32
    return programs * suits, {"BLOCK_M": BLOCK_TOKENS, "BLOCK_K": block_inputs, "BLOCK_N": block_outputs}


@triton.jit
def _multiply_tile(
    program: tl.tensor,
    x: tl.tensor,  # [tokens, HEADS, INPUTS], whose heads are X_STRIDE apart
    weight: tl.tensor,  # for each head, [INPUTS, OUTPUTS] or its transpose; the heads are WEIGHT_STRIDE apart
    out: tl.tensor,  # [tokens, HEADS, OUTPUTS], whose heads are OUT_STRIDE apart
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    head, k = program // blocks % HEADS, tl.arange(0, BLOCK_K)
    n = (program % blocks * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    token = (program // (blocks * HEADS) * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    offsets = n * INPUTS + k[None, :] if TRANSPOSED else n + k[None, :] * OUTPUTS
    weights = tl.load(weight + head * WEIGHT_STRIDE + offsets, (n < OUTPUTS) & (k < INPUTS)[None, :], 0.0)
    pdl_wait(USE_PDL)
    row = token * HEADS + head
    inputs = tl.load(x + row * X_STRIDE + k[:, None], (token < tokens) & (k < INPUTS)[:, None], 0.0)
    tl.store(out + row * OUT_STRIDE + n, tl.dot(weights, inputs) * scale, (token < tokens) & (n < OUTPUTS))


@triton.jit
def _rotated(
    source: tl.tensor, exists: tl.tensor, cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of the rows that begin at `source`."""
    if INTERLEAVED:  # whole rows are loaded, since every other element could be loaded only one at a time
        d = tl.arange(0, 2 * cos.shape[1])[None, :]
        x = tl.load(source + d, exists & (d < 2 * HALF)).to(tl.float32)
        x1, x2 = tl.split(tl.reshape(x, [x.shape[0], cos.shape[1], 2]))
    else:
        d = tl.arange(0, cos.shape[1])[None, :]
        x1 = tl.load(source + d, exists & (d < HALF)).to(tl.float32)
        x2 = tl.load(source + HALF + d, exists & (d < HALF)).to(tl.float32)
    return x1 * cos - x2 * sin, x2 * cos + x1 * sin


@triton.jit(do_not_specialize=["tokens"])
def _latent_rope_and_cache_kernel(
    q: tl.tensor,  # [tokens, HEADS, PLAIN_DIM + ROPE_DIM]
    kv: tl.tensor,  # [tokens, RANK + ROPE_DIM], whose tokens are KV_STRIDE apart
    norm: tl.tensor,
    rope: tl.tensor,  # [positions, ROPE_DIM]: the cosines, then the sines
    req_ids: tl.tensor,
    positions: tl.tensor,
    key_address: tl.int64,
    to_keys: tl.tensor,  # [HEADS, PLAIN_DIM, RANK], whose heads are WEIGHT_STRIDE apart
    out: tl.tensor,  # [tokens, HEADS, ROPE_DIM + RANK]
    tokens: tl.int32,
    eps: float,
    q_scale: float,
    KV_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN_DIM: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ABSORBS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """There is a program for each token. If it ABSORBS, the programs after those multiply by `to_keys`."""
    pdl_launch_dependents(USE_PDL)
    Q_STRIDE: tl.constexpr = PLAIN_DIM + ROPE_DIM
    OUT_STRIDE: tl.constexpr = ROPE_DIM + RANK
    if ABSORBS and tl.program_id(0) >= tokens:
        _multiply_tile(
            tl.program_id(0) - tokens,
            q,
            to_keys,
            out + ROPE_DIM,
            tokens,
            q_scale,
            HEADS,
            PLAIN_DIM,
            RANK,
            Q_STRIDE,
            WEIGHT_STRIDE,
            OUT_STRIDE,
            False,
            BLOCK_M,
            BLOCK_K,
            BLOCK_N,
            USE_PDL,
        )
        return
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    req_id, position = tl.load(req_ids + token).to(tl.int64), tl.load(positions + token).to(tl.int64)
    r = tl.arange(0, BLOCK_RANK)
    latent = tl.load(kv + token * KV_STRIDE + r, r < RANK, 0.0).to(tl.float32)
    scales = tl.load(norm + r, r < RANK).to(tl.float32)
    half: tl.constexpr = ROPE_DIM // 2
    head, d = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    angles = rope + position * ROPE_DIM + d
    cos, sin = tl.load(angles, d < half), tl.load(angles + half, d < half)

    row, mask = token * HEADS + head, (head < HEADS) & (d < half)
    q1, q2 = _rotated(q + row * Q_STRIDE + PLAIN_DIM, head < HEADS, cos, sin, half, INTERLEAVED)
    k1, k2 = _rotated(kv + token * KV_STRIDE + RANK, token < tokens, cos, sin, half, INTERLEAVED)
    latent = normalized(latent, eps, RANK) * scales
    tl.store(out + row * OUT_STRIDE + d, q1 * q_scale, mask)
    tl.store(out + row * OUT_STRIDE + half + d, q2 * q_scale, mask)
    if req_id >= 0:  # the padding rows of a CUDA graph have no slot
        key = cache_pointer(key_address, out, ROPE_DIM + RANK, False) + (req_id * SLOT_TOKENS + position) * TOKEN_STRIDE
        tl.store(key + d, k1, d < half)
        tl.store(key + half + d, k2, d < half)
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
    to_keys: Tensor,
    q_scale: float,
    absorbs: bool,
) -> Tensor:
    tokens, (heads, plain_dim, rank), rope_dim = len(q), to_keys.shape, rope.shape[1]
    programs, blocks = _matmul_blocks(q[:, :, :plain_dim], rank)
    out = q.new_empty(tokens, heads, rope_dim + rank)
    _latent_rope_and_cache_kernel[(tokens + programs * absorbs,)](
        q.contiguous(),
        kv,
        norm,
        rope,
        req_ids,
        positions,
        keys.data_ptr(),
        to_keys,
        out,
        tokens,
        eps,
        q_scale,
        KV_STRIDE=kv.stride(0),
        WEIGHT_STRIDE=to_keys.stride(0),
        SLOT_TOKENS=keys.shape[1],
        TOKEN_STRIDE=keys.stride(1),
        HEADS=heads,
        PLAIN_DIM=plain_dim,
        RANK=rank,
        ROPE_DIM=rope_dim,
        INTERLEAVED=interleaved,
        ABSORBS=absorbs and programs > 0,
        BLOCK_HEADS=triton.next_power_of_2(heads),
        BLOCK_HALF=triton.next_power_of_2(rope_dim // 2),
        BLOCK_RANK=triton.next_power_of_2(rank),
        **blocks,
        **pdl_options(q.device),
    )
    if absorbs and not programs:
        reference.latent_absorb(q, to_keys, q_scale, out)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _latent_to_values_kernel(
    attended: tl.tensor,
    to_values: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    DIM: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    _multiply_tile(
        tl.program_id(0),
        attended,
        to_values,
        out,
        tokens,
        1.0,
        HEADS,
        RANK,
        DIM,
        RANK,
        WEIGHT_STRIDE,
        DIM,
        True,
        BLOCK_M,
        BLOCK_K,
        BLOCK_N,
        USE_PDL,
    )


def latent_to_values(attended: Tensor, to_values: Tensor, out: Tensor) -> None:
    heads, dim, rank = to_values.shape
    programs, blocks = _matmul_blocks(attended, dim)
    if not programs:
        return reference.latent_to_values(attended, to_values, out)
    _latent_to_values_kernel[(programs,)](
        attended, to_values, out, len(out), heads, rank, dim, to_values.stride(0), **blocks, **pdl_options(out.device)
    )
