"""Triton matmuls on FP8 weights, with the scales, the bias, and the activation or the residual folded in."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS, Fp8Activations, Fp8Weight
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_launch_dependents, pdl_options, pdl_wait

PREFETCH = tl.constexpr(2048)  # columns
TOGETHER = tl.constexpr(16)  # blocks of rows that go through the weights side by side, and so find them in L2


@triton.jit
def _weight_rows(nth: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """If gated, each gate's row is followed by its partner's."""
    return tl.minimum(nth // 2, WIDTH - 1) + nth % 2 * WIDTH if GATED else tl.minimum(nth, WIDTH - 1)


@triton.jit
def _finish(
    result: tl.tensor,  # [rows, rows of weights]
    out: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    block: tl.tensor,  # of outputs
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    if GATED:
        gate, up = tl.split(tl.reshape(result, [result.shape[0], result.shape[1] // 2, 2]))
        result = gate * tl.sigmoid(gate) * up
    output = block * result.shape[1] + tl.arange(0, result.shape[1])
    at = out + row[:, None].to(tl.int64) * WIDTH + output[None, :]
    inside = (row[:, None] < rows) & (output[None, :] < WIDTH)
    if ADD:
        result += tl.load(at, inside).to(tl.float32)
    tl.store(at, result, inside)


@triton.jit(do_not_specialize=["rows"])
def _few(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,  # of the result
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Widening is most of the work, so each warp takes other columns of the program's weights."""
    pdl_launch_dependents(USE_PDL)
    first_output = tl.program_id(0) * OUTPUTS
    if USE_PDL and INPUTS >= PREFETCH and INPUTS % 16 == 0:
        # The weights depend on no earlier kernel, so their first part can be on its way to L2 while that one ends.
        lane, piece = tl.arange(0, 32 * WARPS), PREFETCH * OUTPUTS // (32 * WARPS)
        start = weight + _weight_rows(first_output + lane % OUTPUTS, WIDTH, GATED).to(tl.int64) * INPUTS
        arguments = [(start + lane // OUTPUTS * piece).to(tl.int64), tl.full([32 * WARPS], 1, tl.int32) * piece]
        fetch: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(fetch, "=r,l,r", arguments, dtype=tl.int32, is_pure=False, pack=1)
    pdl_wait(USE_PDL)

    channel, row = _weight_rows(first_output + tl.arange(0, OUTPUTS), WIDTH, GATED), tl.arange(0, ROWS)
    warp, column = tl.arange(0, WARPS)[:, None, None] * STEP, tl.arange(0, STEP)
    across, down = warp + column[None, None, :], warp + column[None, :, None]
    weights = weight + channel[None, :, None].to(tl.int64) * INPUTS + across
    inputs = x + row[None, None, :] * INPUTS + down
    total = tl.zeros([WARPS, OUTPUTS, ROWS], tl.float32)
    for first in range(0, INPUTS, WARPS * STEP):
        left = INPUTS - first if INPUTS % (WARPS * STEP) else WARPS * STEP
        some = tl.load(inputs + first, (row[None, None, :] < rows) & (down < left), 0.0)
        wide = upcast(tl.load(weights + first, across < left, 0.0), some.dtype)
        if GROUP:
            at = (first + warp) // GROUP * (2 * WIDTH if GATED else WIDTH) + channel[None, :, None]
            total += tl.dot(wide, some) * tl.load(scales + at, warp < left, 0.0)
        else:
            total = tl.dot(wide, some, total)

    result = tl.trans(tl.sum(total, 0))
    if not GROUP:
        result *= tl.load(scales + channel)[None, :]
    if bias is not None:
        result += tl.load(bias + channel).to(tl.float32)[None, :]
    _finish(result, out, row, rows, tl.program_id(0), WIDTH, GATED, ADD)


@triton.jit(do_not_specialize=["rows"])
def _many(
    x: tl.tensor,
    row_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,  # of the result
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    channels: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    band_size: tl.constexpr = TOGETHER * ((channels + OUTPUTS - 1) // OUTPUTS)
    band, nth = tl.program_id(0) // band_size * TOGETHER, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(rows, ROWS) - band, TOGETHER)
    row, block = (band + nth % height) * ROWS + tl.arange(0, ROWS), nth // height
    channel, column = _weight_rows(block * OUTPUTS + tl.arange(0, OUTPUTS), WIDTH, GATED), tl.arange(0, STEP)
    real = tl.minimum(row, rows - 1)
    inputs = x + real[:, None].to(tl.int64) * INPUTS + column[None, :]
    weights = weight + channel[None, :].to(tl.int64) * INPUTS + column[:, None]
    total = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for first in range(0, INPUTS, STEP):
        inside = column < (INPUTS - first if INPUTS % STEP else STEP)
        some, part = tl.load(inputs + first, inside[None, :], 0.0), tl.load(weights + first, inside[:, None], 0.0)
        if GROUP:
            total += tl.dot(some, part) * tl.load(scales + first // GROUP * channels + channel)[None, :]
        else:
            total = tl.dot(some, part, total)

    total *= tl.load(row_scales + real)[:, None]
    if not GROUP:
        total *= tl.load(scales + channel)[None, :]
    if bias is not None:
        total += tl.load(bias + channel).to(tl.float32)[None, :]
    _finish(total, out, row, rows, block, WIDTH, GATED, ADD)


class Tiles(NamedTuple):
    """What a program takes on. Those chosen here need under 100 KB of shared memory."""

    rows: int
    outputs: int
    step: int  # columns at a time
    warps: int
    stages: int


def tiles_for(x: Tensor | Fp8Activations) -> Tiles:
    if not isinstance(x, Fp8Activations):
        assert len(x) <= MAX_UNQUANTIZED_ROWS
        return Tiles(8, 32, 128, 4, 5) if len(x) <= 8 else Tiles(MAX_UNQUANTIZED_ROWS, 32, 128, 4, 4)
    return Tiles(64, 64, 128, 4, 5) if len(x.values) <= 256 else Tiles(128, 128, 128, 8, 3)


def triton_matmul(
    x: Tensor | Fp8Activations,
    matrix: Fp8Weight,
    bias: Tensor | None,
    gated: bool,
    residual: Tensor | None,
    tiles: Tiles,
) -> Tensor:
    values, channels = x.values if isinstance(x, Fp8Activations) else x, len(matrix.values)
    (rows, inputs), width = values.shape, channels // (1 + gated)
    out = values.new_empty(rows, width, dtype=x.dtype) if residual is None else residual
    common = (
        matrix.values,
        matrix.scales,
        bias,
        out,
        rows,
        width,
        inputs,
        matrix.group_size,
        gated,
        residual is not None,
    )
    shape = (tiles.rows, tiles.outputs, min(tiles.step, matrix.group_size or tiles.step))
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, **pdl_options(out.device)}
    grid = (triton.cdiv(channels, tiles.outputs) * triton.cdiv(rows, tiles.rows),)
    if isinstance(x, Fp8Activations):
        _many[grid](values, x.scales, *common, *shape, **options)
    else:
        _few[grid](values, *common, *shape, tiles.warps, **options)
    return out
