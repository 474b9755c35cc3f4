"""Quantises activations to FP8 with one scale a row: alone, or fused with the RMSNorm or the activation before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels import fp8
from vattn.workers.kernels.expert_mlp import HeldExperts
from vattn.workers.kernels.fp8 import FP8, Fp8Activations
from vattn.workers.kernels.triton_ops.held_experts import held_options, is_held
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

FP8_MAX, MIN_AMAX = tl.constexpr(fp8.FP8_MAX), tl.constexpr(fp8.MIN_AMAX)


@triton.jit
def _quantize_kernel(
    x: tl.tensor,  # [rows, 2 * WIDTH] if GATED, and otherwise [rows, WIDTH]
    norm_weight: tl.tensor,  # None for no norm
    values: tl.tensor,
    scales: tl.tensor,
    topk_ids: tl.tensor,  # [rows] if HELD_EXPERTS, and otherwise None
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    FIRST_EXPERT: tl.constexpr,
    HELD_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if HELD_EXPERTS and not is_held(tl.load(topk_ids + row), FIRST_EXPERT, HELD_EXPERTS):
        return
    mask, source = columns < WIDTH, x + row * (2 * WIDTH if GATED else WIDTH) + columns
    y = tl.load(source, mask, 0.0).to(tl.float32)
    if GATED:
        y *= tl.sigmoid(y) * tl.load(source + WIDTH, mask, 0.0).to(tl.float32)
    if norm_weight is not None:
        y *= tl.load(norm_weight + columns, mask, 0.0).to(tl.float32) * tl.rsqrt(tl.sum(y * y) / WIDTH + eps)
    amax = tl.maximum(tl.max(tl.abs(y)), MIN_AMAX)
    tl.store(values + row * WIDTH + columns, y * (FP8_MAX / amax), mask)
    tl.store(scales + row, amax / FP8_MAX)


def _quantize(
    x: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    topk_ids: Tensor | None = None,
    held: HeldExperts | None = None,
) -> Fp8Activations:
    rows, width = x.shape[0], x.shape[1] // (1 + gated)
    values, scales = x.new_empty(rows, width, dtype=FP8), x.new_empty(rows, 1, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    options = {"num_warps": min(max(block // 512, 1), 16), **held_options(held), **pdl_options(x.device)}
    _quantize_kernel[(rows,)](
        x, norm_weight, values, scales, topk_ids, eps, WIDTH=width, BLOCK=block, GATED=gated, **options
    )
    return Fp8Activations(values, scales, x.dtype)


def quantize(x: Tensor) -> Fp8Activations:
    return _quantize(x)


def quantize_pairs(x: Tensor, topk_ids: Tensor, held: HeldExperts | None) -> Fp8Activations:
    """The rows are the pairs of `topk_ids`, and those of other ranks' experts are skipped."""
    return _quantize(x, topk_ids=topk_ids if held else None, held=held)


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float) -> Fp8Activations:
    return _quantize(x.contiguous(), weight, eps)


def silu_mul_quantize(gate_up: Tensor) -> Fp8Activations:
    return _quantize(gate_up, gated=True)
