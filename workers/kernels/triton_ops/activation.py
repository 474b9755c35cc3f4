"""The activations of a gated MLP, the gate on attention's output, and the cap on the logits."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.expert_mlp import CLAMPED_SLOPE, PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

BLOCK = 1024  # columns for each program
SLOPE = tl.constexpr(CLAMPED_SLOPE)


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """The constants are those of an `ExpertMlp`."""
    sigmoid_input = gate
    if ACTIVATION == "gelu":  # its tanh form has the factor (1 + tanh(z)) / 2, which equals sigmoid(2z)
        sigmoid_input = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    if ACTIVATION == "clamped":
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
        sigmoid_input = SLOPE * gate
    return gate * tl.sigmoid(sigmoid_input) * up


@triton.jit
def gate_or_up_channel(n: tl.tensor, is_up: tl.tensor, N: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Where the nth of N gate channels lies among all 2 * N, or if `is_up` is 1, the nth up channel."""
    return 2 * n + is_up if ACTIVATION == "clamped" else n + is_up * N


@triton.jit
def channels_in_eights(first_n: tl.tensor, i: tl.tensor, N: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """A gated matmul's tile of channels. Gate and up alternate in eights, which leaves each pair in one thread."""
    return gate_or_up_channel((first_n + i // 16 * 8 + i % 8) % N, i // 8 % 2, N, ACTIVATION)


@triton.jit
def activated_in_eights(tile: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """From [rows, channels in that order] to [rows, half as many]."""
    gate, up = tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], tile.shape[1] // 16, 2, 8]), [0, 1, 3, 2]))
    return tl.reshape(activated(gate, up, ACTIVATION, LIMIT), [tile.shape[0], tile.shape[1] // 2])


@triton.jit
def _act_and_mul_kernel(
    gate_up: tl.tensor,  # [rows, 2 * WIDTH]
    out: tl.tensor,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    program = tl.program_id(0)
    blocks_per_row: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (program // blocks_per_row).to(tl.int64)
    columns = program % blocks_per_row * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + gate_or_up_channel(columns, 0, WIDTH, ACTIVATION), mask).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + gate_or_up_channel(columns, 1, WIDTH, ACTIVATION), mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activated(gate, up, ACTIVATION, LIMIT), mask)


def activate(gate_up: Tensor, mlp: ExpertMlp) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (rows * triton.cdiv(width, BLOCK),)
    _act_and_mul_kernel[grid](gate_up, out, width, BLOCK, mlp.activation, mlp.limit, **pdl_options(out.device))
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    return activate(gate_up, PLAIN_MLP)


def gelu_mul(gate_up: Tensor) -> Tensor:
    return activate(gate_up, ExpertMlp("gelu"))


@triton.jit
def _sigmoid_mul_kernel(
    gate: tl.tensor,  # [rows, WIDTH], whose rows are GATE_STRIDE apart
    x: tl.tensor,  # [rows, WIDTH]
    out: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, row * WIDTH + columns
    factor = tl.sigmoid(tl.load(gate + row * GATE_STRIDE + columns, mask).to(tl.float32))
    tl.store(out + offsets, factor * tl.load(x + offsets, mask).to(tl.float32), mask)


def sigmoid_mul(gate: Tensor, x: Tensor) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    _sigmoid_mul_kernel[(rows, triton.cdiv(width, BLOCK))](
        gate, x.contiguous(), out, GATE_STRIDE=gate.stride(0), WIDTH=width, BLOCK=BLOCK, **pdl_options(x.device)
    )
    return out


@triton.jit
def _cap_logits_kernel(
    logits: tl.tensor,  # [rows, WIDTH]
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    row, columns = logits + tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(row + columns, columns < WIDTH).to(tl.float32)
    tl.store(row + columns, CAP * (2 * tl.sigmoid(x * (2 / CAP)) - 1), columns < WIDTH)  # tanh(z) = 2 sigmoid(2z) - 1


def cap_logits(logits: Tensor, cap: float) -> None:
    (rows, width), block = logits.shape, 4 * BLOCK
    _cap_logits_kernel[(rows, triton.cdiv(width, block))](
        logits, float(cap), width, block, **pdl_options(logits.device)
    )
