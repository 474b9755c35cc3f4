"""RMSNorm, over a token's hidden state or over each head of Q and K."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_launch_dependents, pdl_options, pdl_wait

BLOCK_HEADS = 8  # heads for each program of `qk_norm`


@triton.jit
def normalized(row: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps)


def row_options(x: Tensor) -> dict[str, int]:
    """For a kernel that has a program for each row of x."""
    block = triton.next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(max(block // 512, 1), 16), **pdl_options(x.device)}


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
    tl.store(out + offsets, normalized(hidden, eps, WIDTH) * scale, mask)


def rms_norm(x: Tensor, weight: Tensor, eps: float, partial_sums: Tensor | None = None) -> Tensor:
    out, count = torch.empty_like(x), 0 if partial_sums is None else len(partial_sums)
    _rms_norm_kernel[(len(x),)](x, weight, partial_sums, out, eps, NUM_PARTIALS=count, **row_options(x))
    return out


@triton.jit
def _add_norm_kernel(
    x: tl.tensor,  # [rows, WIDTH]
    update: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,  # [1], or None
    next_weights: tl.tensor,  # [NUM_NEXT, WIDTH], or None
    out: tl.tensor,  # [NUM_NEXT, rows, WIDTH], or None
    eps: float,
    NUM_NEXT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    columns, row, rows = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    mask, offsets = columns < WIDTH, row * WIDTH + columns
    total, factors = tl.load(x + offsets, mask, 0.0).to(tl.float32), tl.load(weight + columns, mask, 0.0)
    total += normalized(tl.load(update + offsets, mask, 0.0).to(tl.float32), eps, WIDTH) * factors.to(tl.float32)
    if scale is not None:
        total *= tl.load(scale)
    rounded = total.to(x.dtype.element_ty)
    tl.store(x + offsets, rounded, mask)
    if NUM_NEXT:
        normed = normalized(rounded.to(tl.float32), eps, WIDTH)
        for nth in tl.static_range(NUM_NEXT):
            next_factors = tl.load(next_weights + nth * WIDTH + columns, mask).to(tl.float32)
            tl.store(out + nth * rows * WIDTH + offsets, normed * next_factors, mask)


def add_norm(
    x: Tensor,
    update: Tensor,
    weight: Tensor,
    eps: float,
    scale: Tensor | None = None,
    next_weights: Tensor | None = None,
) -> Tensor | None:
    count = 0 if next_weights is None else len(next_weights)
    out = x.new_empty(count, *x.shape) if count else None
    _add_norm_kernel[(len(x),)](x, update, weight, scale, next_weights, out, eps, NUM_NEXT=count, **row_options(x))
    return out


@triton.jit
def _sum_of_norms_kernel(
    a: tl.tensor,  # [rows, WIDTH]
    a_weight: tl.tensor,
    b: tl.tensor,
    b_weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    columns = tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    first, second = tl.load(a + offsets, mask, 0.0).to(tl.float32), tl.load(b + offsets, mask, 0.0).to(tl.float32)
    total = normalized(first, eps, WIDTH) * tl.load(a_weight + columns, mask).to(tl.float32)
    total += normalized(second, eps, WIDTH) * tl.load(b_weight + columns, mask).to(tl.float32)
    tl.store(out + offsets, total, mask)


def sum_of_norms(a: Tensor, a_weight: Tensor, b: Tensor, b_weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(a)
    _sum_of_norms_kernel[(len(a),)](a, a_weight, b, b_weight, out, eps, **row_options(a))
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
