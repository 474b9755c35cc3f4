"""Matmuls of a few rows, which take as long as reading the weights does.

At that size every launch shows, so the activation or the residual after a matmul is folded in.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.chain import chained, let_next_start, wait

MAX_ROWS = 16  # cuBLAS is as quick from about twice this
OUTPUTS = tl.constexpr(32)  # rows of the weights for each program
STEP = tl.constexpr(256)  # of their columns at a time
PREFETCH = tl.constexpr(1024)  # columns


@triton.jit
def _weight_rows(nth: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """This program's rows of the weights. If gated, each gate's row is followed by its partner's."""
    nth += tl.program_id(0) * OUTPUTS
    row = tl.minimum(nth // 2, WIDTH - 1) + nth % 2 * WIDTH if GATED else tl.minimum(nth, WIDTH - 1)
    return row.to(tl.int64)


@triton.jit(do_not_specialize=["rows"])
def _thin(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,  # of the result
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    if CHAINED and INPUTS >= PREFETCH:
        # The weights depend on no earlier kernel, so their first part can be on its way to L2 while that one ends.
        lane, piece = tl.arange(0, 128), PREFETCH * OUTPUTS // 128
        start = weight + _weight_rows(lane % OUTPUTS, WIDTH, GATED) * INPUTS + lane // OUTPUTS * piece
        arguments = [start.to(tl.int64), tl.full([128], 2, tl.int32) * piece]
        fetch: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(fetch, "=r,l,r", arguments, dtype=tl.int32, is_pure=False, pack=1)
    wait(CHAINED)

    row, column = tl.arange(0, ROWS), tl.arange(0, STEP)
    weights = weight + _weight_rows(tl.arange(0, OUTPUTS), WIDTH, GATED)[:, None] * INPUTS + column[None, :]
    inputs = x + row[None, :] * INPUTS + column[:, None]
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for first in range(0, INPUTS, STEP):
        total = tl.dot(tl.load(weights + first), tl.load(inputs + first, row[None, :] < rows, 0.0), total)

    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [ROWS, OUTPUTS // 2, 2]))
        result = gate * tl.sigmoid(gate) * up
    output = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])
    at, inside = out + row[:, None] * WIDTH + output[None, :], (row[:, None] < rows) & (output[None, :] < WIDTH)
    if ADD:
        result += tl.load(at, inside).to(tl.float32)
    tl.store(at, result, inside)


def suits(weight: Tensor) -> bool:
    """It is tuned for Hopper's shared memory."""
    hopper = weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] == 9
    return hopper and weight.element_size() == 2 and weight.shape[1] % STEP.value == 0


def thin_matmul(x: Tensor, weight: Tensor, gated: bool = False, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T, perhaps put through `silu_mul`, or added `onto` a tensor."""
    width = len(weight) // 2 if gated else len(weight)
    out = x.new_empty(len(x), width) if onto is None else onto
    shape = (len(x), width, x.shape[1], 8 if len(x) <= 8 else MAX_ROWS, gated, onto is not None)
    options = {"num_stages": 6 if len(x) <= 8 else 5, "num_warps": 2}  # two programs fit a multiprocessor
    _thin[(triton.cdiv(len(weight), OUTPUTS.value),)](x, weight, out, *shape, **options, **chained(x.device))
    return out
