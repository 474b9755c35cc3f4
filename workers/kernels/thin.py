"""Matmuls of a few rows, which take as long as reading the weights does.

At that size every launch shows, so the norm before a matmul and the activation or the residual after it are folded in.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.chain import chained, let_next_start, wait

MAX_ROWS = 16  # cuBLAS is as quick from about twice this
TUNING = {"OUTPUTS": 32, "STEP": 256, "PREFETCH": 1024, "EARLY": True, "num_stages": 6, "num_warps": 2}


@triton.jit(do_not_specialize=["rows"])
def _thin(
    x: tl.tensor,
    weight: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: float,
    rows: tl.int32,
    WIDTH: tl.constexpr,  # of the result
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if EARLY:
        let_next_start(CHAINED)
    if CHAINED and PREFETCH > 0 and INPUTS >= PREFETCH:
        # The weights depend on no earlier kernel, so their first part can be on its way to L2 while that one ends.
        lane, piece = tl.arange(0, 128), PREFETCH * OUTPUTS // 128
        start = weight + _weight_rows(lane % OUTPUTS, WIDTH, OUTPUTS, GATED) * INPUTS + lane // OUTPUTS * piece
        arguments = [start.to(tl.int64), tl.full([128], 2, tl.int32) * piece]
        fetch: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(fetch, "=r,l,r", arguments, dtype=tl.int32, is_pure=False, pack=1)
    wait(CHAINED)

    row, column = tl.arange(0, ROWS), tl.arange(0, STEP)
    weights = weight + _weight_rows(tl.arange(0, OUTPUTS), WIDTH, OUTPUTS, GATED)[:, None] * INPUTS + column[None, :]
    inputs = x + row[None, :] * INPUTS + column[:, None]
    total, squares = tl.zeros([OUTPUTS, ROWS], tl.float32), tl.zeros([STEP, ROWS], tl.float32)
    for first in range(0, INPUTS, STEP):
        part = tl.load(inputs + first, row[None, :] < rows, 0.0)
        if norm is not None:  # dividing by the root mean square can wait until the end
            wide = part.to(tl.float32)
            squares += wide * wide
            part *= tl.load(norm + first + column)[:, None]
        total = tl.dot(tl.load(weights + first), part, total)
    if not EARLY:
        let_next_start(CHAINED)

    result = tl.trans(total)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 0) / INPUTS + eps)[:, None]
    if GATED:
        gate, up = tl.split(tl.reshape(result, [ROWS, OUTPUTS // 2, 2]))
        result = gate * tl.sigmoid(gate) * up
    output = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])
    at, inside = out + row[:, None] * WIDTH + output[None, :], (row[:, None] < rows) & (output[None, :] < WIDTH)
    if ADD:
        result += tl.load(at, inside).to(tl.float32)
    tl.store(at, result, inside)


@triton.jit
def _weight_rows(nth: tl.tensor, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """This program's rows of the weights. If gated, each gate's row is followed by its partner's."""
    nth += tl.program_id(0) * OUTPUTS
    row = tl.minimum(nth // 2, WIDTH - 1) + nth % 2 * WIDTH if GATED else tl.minimum(nth, WIDTH - 1)
    return row.to(tl.int64)


def suits(weight: Tensor) -> bool:
    """It is tuned for Hopper's shared memory, and scaling before the norm would overflow float16."""
    hopper = weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] == 9
    return hopper and weight.dtype == torch.bfloat16 and weight.shape[1] % TUNING["STEP"] == 0


def thin_matmul(
    x: Tensor,
    weight: Tensor,
    norm: Tensor | None = None,
    eps: float = 0,
    gated: bool = False,
    onto: Tensor | None = None,
) -> Tensor:
    """x @ weight.T, with x first through `rms_norm`, and the product through `silu_mul` or added `onto` a tensor."""
    width = len(weight) // 2 if gated else len(weight)
    out = x.new_empty(len(x), width) if onto is None else onto
    shape = (len(x), width, x.shape[1], 8 if len(x) <= 8 else MAX_ROWS, gated, onto is not None)
    grid = (triton.cdiv(len(weight), TUNING["OUTPUTS"]),)
    _thin[grid](x, weight, norm, out, float(eps), *shape, **TUNING, **chained(x.device))
    return out
