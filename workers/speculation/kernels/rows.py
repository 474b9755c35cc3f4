"""Triton kernels that move hidden states. Unlike torch's, they let the next matmul begin to read its weights."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.norm import normalized, row_options
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options
from vattn.workers.layers.norm import Normed

COPY_BLOCK = 2048  # columns for each program


@triton.jit
def _copy_rows_kernel(
    source: tl.tensor,
    target: tl.tensor,
    source_rows: tl.tensor,  # this and the next may be None
    target_rows: tl.tensor,
    source_stride: int,
    target_stride: int,
    width: int,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (rows, blocks of columns)."""
    pdl_launch_and_wait(USE_PDL)
    nth, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source_row, target_row = nth, nth
    if source_rows is not None:
        source_row = tl.load(source_rows + nth).to(tl.int64)
    if target_rows is not None:
        target_row = tl.load(target_rows + nth).to(tl.int64)
    values = tl.load(source + source_row * source_stride + column, (column < width) & (source_row >= 0), 0)
    tl.store(target + target_row * target_stride + column, values, (column < width) & (target_row >= 0))


def copy_rows(
    source: Tensor, target: Tensor, source_rows: Tensor | None = None, target_rows: Tensor | None = None
) -> Tensor:
    rows, width = len(source if source_rows is None else source_rows), source.shape[1]
    assert width == 1 or source.stride(1) == target.stride(1) == 1
    _copy_rows_kernel[(rows, triton.cdiv(width, COPY_BLOCK))](
        source,
        target,
        source_rows,
        target_rows,
        source.stride(0),
        target.stride(0),
        width,
        BLOCK=COPY_BLOCK,
        **pdl_options(source.device),
    )
    return target


@triton.jit
def _norm_row(
    x: tl.tensor, weight: tl.tensor, eps: float, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    mask = column < WIDTH
    hidden, scale = tl.load(x + column, mask, 0.0).to(tl.float32), tl.load(weight + column, mask).to(tl.float32)
    tl.store(out + column, normalized(hidden, eps, WIDTH) * scale, mask)


@triton.jit
def _join_norms_kernel(
    left: tl.tensor,  # [rows, WIDTH]
    left_weight: tl.tensor,
    left_eps: float,
    right: tl.tensor,
    right_weight: tl.tensor,
    right_eps: float,
    out: tl.tensor,  # [rows, 2 * WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (rows, 2)."""
    pdl_launch_and_wait(USE_PDL)
    start = tl.program_id(0).to(tl.int64) * WIDTH
    if tl.program_id(1) == 0:
        _norm_row(left + start, left_weight, left_eps, out + 2 * start, WIDTH, BLOCK)
    else:
        _norm_row(right + start, right_weight, right_eps, out + 2 * start + WIDTH, WIDTH, BLOCK)


def join_norms(left: Normed, right: Normed) -> Tensor:
    rows, width = left.x.shape
    out = left.x.new_empty(rows, 2 * width)
    _join_norms_kernel[(rows, 2)](
        left.x, left.weight, left.eps, right.x, right.weight, right.eps, out, **row_options(left.x)
    )
    return out
