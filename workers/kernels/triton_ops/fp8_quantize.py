"""Narrows rows to FP8, alone or as the end of a norm or an activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels import fp8
from vattn.workers.kernels.fp8 import FP8, Fp8Activations
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

FP8_MAX, MIN_AMAX = tl.constexpr(fp8.FP8_MAX), tl.constexpr(fp8.MIN_AMAX)


@triton.jit
def _narrow(
    x: tl.tensor,
    weight: tl.tensor,  # a norm's, or None
    values: tl.tensor,
    scales: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,  # of the result
    BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, source = columns < WIDTH, x + row * (2 * WIDTH if GATED else WIDTH) + columns
    wide = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        wide *= tl.sigmoid(wide) * tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    if weight is not None:
        wide *= tl.load(weight + columns, inside, 0.0).to(tl.float32) * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    top = tl.maximum(tl.max(tl.abs(wide)), MIN_AMAX)
    tl.store(values + row * WIDTH + columns, wide * (FP8_MAX / top), inside)
    tl.store(scales + row, top / FP8_MAX)


def _launch(x: Tensor, weight: Tensor | None = None, eps: float = 0.0, gated: bool = False) -> Fp8Activations:
    rows, width = x.shape[0], x.shape[1] // (1 + gated)
    values, scales = x.new_empty(rows, width, dtype=FP8), x.new_empty(rows, 1, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _narrow[(rows,)](x, weight, values, scales, eps, width, block, gated, num_warps=warps, **pdl_options(x.device))
    return Fp8Activations(values, scales, x.dtype)


def quantize(x: Tensor) -> Fp8Activations:
    return _launch(x)


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float) -> Fp8Activations:
    return _launch(x, weight, eps)


def silu_mul_quantize(gate_up: Tensor) -> Fp8Activations:
    return _launch(gate_up, gated=True)
