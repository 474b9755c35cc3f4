"""RMSNorm, over a token's hidden state or over each head of Q and K."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_launch_dependents, pdl_options, pdl_wait

BLOCK_HEADS = 8  # heads for each program of `qk_norm`


@triton.jit
def _rms_norm_kernel(
    x: tl.tensor,  # [rows, WIDTH]
    weight: tl.tensor,
    partial_sums: tl.tensor,  # [NUM_PARTIALS, rows, WIDTH], or None
    out: tl.tensor,
    eps: float,
    NUM_PARTIALS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    offsets = row * WIDTH + columns
    pdl_launch_dependents(USE_PDL)
    scale = tl.load(weight + columns, mask).to(tl.float32)  # no kernel writes the weight, so this need not wait
    pdl_wait(USE_PDL)
    hidden = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if NUM_PARTIALS:
        for partial in tl.static_range(NUM_PARTIALS):
            hidden += tl.load(partial_sums + partial * rows * WIDTH + offsets, mask, 0.0).to(tl.float32)
        rounded = hidden.to(x.dtype.element_ty)
        tl.store(x + offsets, rounded, mask)
        hidden = rounded.to(tl.float32)
    tl.store(out + offsets, hidden * tl.rsqrt(tl.sum(hidden * hidden) / WIDTH + eps) * scale, mask)


def rms_norm(x: Tensor, weight: Tensor, eps: float, partial_sums: Tensor | None = None) -> Tensor:
    out, width = torch.empty_like(x), x.shape[1]
    block = triton.next_power_of_2(width)
    _rms_norm_kernel[(len(x),)](
        x,
        weight,
        partial_sums,
        out,
        eps,
        NUM_PARTIALS=0 if partial_sums is None else len(partial_sums),
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        **pdl_options(x.device),
    )
    return out


@triton.jit
def _qk_norm_kernel(
    qkv: tl.tensor,  # [tokens, WIDTH]
    scales: tl.tensor,  # [HEADS, DIM]
    eps: float,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,  # of Q and K together
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    head, d = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    mask, offsets = (head < HEADS) & (d < DIM), head * DIM + d
    row = qkv + tl.program_id(0).to(tl.int64) * WIDTH
    x, scale = tl.load(row + offsets, mask, 0.0).to(tl.float32), tl.load(scales + offsets, mask)
    tl.store(row + offsets, x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * scale, mask)


def qk_norm(qkv: Tensor, scales: Tensor, eps: float) -> Tensor:
    heads, dim = scales.shape
    _qk_norm_kernel[(len(qkv), triton.cdiv(heads, BLOCK_HEADS))](
        qkv,
        scales,
        eps,
        WIDTH=qkv.shape[1],
        HEADS=heads,
        DIM=dim,
        BLOCK_HEADS=BLOCK_HEADS,
        BLOCK_DIM=triton.next_power_of_2(dim),
        **pdl_options(qkv.device),
    )
    return qkv
