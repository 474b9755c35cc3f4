"""RMSNorm over a token's hidden state."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.norm_operands import SumOfNorms
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_dependents, pdl_options, pdl_wait

# Up to this many rows, `add_norm` loads its weights while the kernel before it still runs. With more rows, the
# registers that this takes would leave too few programs on an SM to keep the memory busy.
MAX_ROWS_FOR_EARLY_LOADS = 256


@triton.jit
def normalized(row: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps)


@triton.jit
def _added_up(partial_sums: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`partial_sums` points at this program's row of the first, in [COUNT, programs, WIDTH]."""
    total = tl.load(partial_sums, mask, 0.0).to(tl.float32)
    for nth in tl.static_range(1, COUNT):
        total += tl.load(partial_sums + nth * tl.num_programs(0).to(tl.int64) * WIDTH, mask, 0.0).to(tl.float32)
    return total


def row_options(x: Tensor) -> dict[str, int]:
    """For a kernel that has a program for each row of x."""
    block = triton.next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(max(block // 512, 1), 16), **pdl_options(x.device)}


@triton.jit
def _rms_norm_kernel(
    x: tl.tensor,  # [rows, WIDTH], whose rows are X_STRIDE apart
    weight: tl.tensor,
    partial_sums: tl.tensor,  # [NUM_PARTIALS, rows, WIDTH], or None
    out: tl.tensor,
    eps: float,
    X_STRIDE: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    row = tl.program_id(0).to(tl.int64)
    offsets, x = row * WIDTH + columns, x + row * X_STRIDE + columns
    pdl_launch_dependents(USE_PDL)
    scale = tl.load(weight + columns, mask).to(tl.float32)  # no kernel writes the weight, so this need not wait
    pdl_wait(USE_PDL)
    hidden = tl.load(x, mask, 0.0).to(tl.float32)
    if NUM_PARTIALS:
        hidden += _added_up(partial_sums + offsets, mask, NUM_PARTIALS, WIDTH)
        rounded = hidden.to(x.dtype.element_ty)
        tl.store(x, rounded, mask)
        hidden = rounded.to(tl.float32)
    tl.store(out + offsets, normalized(hidden, eps, WIDTH) * scale, mask)


def rms_norm(x: Tensor, weight: Tensor, eps: float, partial_sums: Tensor | None = None) -> Tensor:
    out, count = x.new_empty(x.shape), 0 if partial_sums is None else len(partial_sums)
    _rms_norm_kernel[(len(x),)](x, weight, partial_sums, out, eps, x.stride(0), count, **row_options(x))
    return out


@triton.jit
def _factors(weight: tl.tensor, loaded: tl.tensor, EARLY: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """A norm's weight in float32. Unless EARLY it is loaded here, and the compiler drops the first load."""
    columns = tl.arange(0, loaded.shape[0])
    return (loaded if EARLY else tl.load(weight + columns, columns < WIDTH, 0.0)).to(tl.float32)


@triton.jit
def _add_norm_kernel(
    x: tl.tensor,  # [rows, WIDTH]
    first: tl.tensor,  # This and the next three are a `SumOfNorms`, or else the update and three times None.
    first_weight: tl.tensor,
    second: tl.tensor,
    second_weight: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,  # [1], or None
    next_weights: tl.tensor,  # [NUM_NEXT, WIDTH], or None
    out: tl.tensor,  # [NUM_NEXT, rows, WIDTH], or None
    eps: float,
    NUM_FIRST: tl.constexpr,
    NUM_SECOND: tl.constexpr,
    NUM_NEXT: tl.constexpr,
    EARLY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    columns, row, rows = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    mask, offsets = columns < WIDTH, row * WIDTH + columns
    factors, factor = tl.load(weight + columns, mask, 0.0), 1.0 if scale is None else tl.load(scale)
    next_factors = ()  # type: tuple[tl.tensor, ...]
    for nth in tl.static_range(NUM_NEXT):
        next_factors += (tl.load(next_weights + nth * WIDTH + columns, mask),)
    if NUM_SECOND:
        first_factors = tl.load(first_weight + columns, mask, 0.0)
        second_factors = tl.load(second_weight + columns, mask, 0.0)
    pdl_wait(USE_PDL)
    residual, update = tl.load(x + offsets, mask, 0.0), _added_up(first + offsets, mask, NUM_FIRST, WIDTH)
    if NUM_SECOND:
        other = _added_up(second + offsets, mask, NUM_SECOND, WIDTH)
        update = normalized(update, eps, WIDTH) * _factors(first_weight, first_factors, EARLY, WIDTH)
        update += normalized(other, eps, WIDTH) * _factors(second_weight, second_factors, EARLY, WIDTH)
    update = normalized(update, eps, WIDTH) * _factors(weight, factors, EARLY, WIDTH)
    rounded = ((residual.to(tl.float32) + update) * factor).to(x.dtype.element_ty)
    tl.store(x + offsets, rounded, mask)
    if NUM_NEXT:
        normed = normalized(rounded.to(tl.float32), eps, WIDTH)
        for nth in tl.static_range(NUM_NEXT):
            own = _factors(next_weights + nth * WIDTH, next_factors[nth], EARLY, WIDTH)
            tl.store(out + nth * rows * WIDTH + offsets, normed * own, mask)


def add_norm(
    x: Tensor,
    update: Tensor | SumOfNorms,
    weight: Tensor,
    eps: float,
    scale: Tensor | None = None,
    next_weights: Tensor | None = None,
) -> Tensor | None:
    terms = update if isinstance(update, SumOfNorms) else (update, None, None, None)
    counts = [0 if each is None else len(each) for each in (terms[0], terms[2], next_weights)]
    out = x.new_empty(counts[2], *x.shape) if counts[2] else None
    early = len(x) <= MAX_ROWS_FOR_EARLY_LOADS
    _add_norm_kernel[(len(x),)](x, *terms, weight, scale, next_weights, out, eps, *counts, early, **row_options(x))
    return out
