"""RMSNorm, over a token's hidden state or over each head of Q and K."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_launch_dependents, pdl_options, pdl_wait


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    partial_sums: tl.tensor,
    out: tl.tensor,
    eps: float,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    at = row * WIDTH + columns
    pdl_launch_dependents(USE_PDL)
    scale = tl.load(weight + columns, inside).to(tl.float32)
    pdl_wait(USE_PDL)
    wide = tl.load(x + at, inside, 0.0).to(tl.float32)
    if PARTS:
        for part in tl.static_range(PARTS):
            wide += tl.load(partial_sums + part * rows * WIDTH + at, inside, 0.0).to(tl.float32)
        whole = wide.to(x.dtype.element_ty)
        tl.store(x + at, whole, inside)
        wide = whole.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * scale, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, partial_sums: Tensor | None = None) -> Tensor:
    out, width, count = torch.empty_like(x), x.shape[1], 0 if partial_sums is None else len(partial_sums)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(len(x),)](
        x, weight, partial_sums, out, eps, count, width, block, num_warps=warps, **pdl_options(x.device)
    )
    return out


@triton.jit
def _norm_heads(
    qkv: tl.tensor,
    scales: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    head, d = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    inside, at = (head < HEADS) & (d < DIM), head * DIM + d
    row = qkv + tl.program_id(0).to(tl.int64) * WIDTH
    wide, scale = tl.load(row + at, inside, 0.0).to(tl.float32), tl.load(scales + at, inside)
    tl.store(row + at, wide * tl.rsqrt(tl.sum(wide * wide, 1) / DIM + eps)[:, None] * scale, inside)


def qk_norm(qkv: Tensor, scales: Tensor, eps: float) -> Tensor:
    heads, dim = scales.shape
    shape = (qkv.shape[1], heads, dim, 8, triton.next_power_of_2(dim))
    _norm_heads[(len(qkv), triton.cdiv(heads, 8))](qkv, scales, eps, *shape, **pdl_options(qkv.device))
    return qkv
