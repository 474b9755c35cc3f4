"""The activations of a gated MLP."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    program = tl.program_id(0)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (program // blocks).to(tl.int64)
    columns = program % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    # GELU's (1 + tanh(z)) / 2 is sigmoid(2z).
    opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(opening) * up, inside)


def _gated(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _gate[(rows * triton.cdiv(width, 1024),)](gate_up, out, width, 1024, gelu, **pdl_options(out.device))
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    return _gated(gate_up, gelu=False)


def gelu_mul(gate_up: Tensor) -> Tensor:
    return _gated(gate_up, gelu=True)
