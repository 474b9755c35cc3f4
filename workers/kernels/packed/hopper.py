"""The kernels of reference.py on Hopper. What csrc/packed_matmul.cu cannot take goes to those of gpu.py."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.hopper.compiler import num_sms
from vattn.workers.kernels.packed import gpu, hopper_matmul
from vattn.workers.kernels.packed.hopper_matmul import EXPERT_BOX_ROWS, FEW_ROWS, MAX_ROWS, Tiling
from vattn.workers.kernels.packed.layout import BLOCK, PackedWeight
from vattn.workers.kernels.triton_ops.moe.grouped import sum_pairs
from vattn.workers.kernels.triton_ops.moe.sorted_pairs import sort_pairs, sum_sorted
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

MIN_ROWS_FOR_CUBLAS = 4096  # From here on, a dense matrix is widened into a temporary for cuBLAS.
MAX_TOKENS_TO_COPY_BY_ROW = 8  # With more, a launch that puts the pairs' rows in order pays for itself.
SUM_CYCLES = 3000  # of a launch that only adds partial sums up


@triton.jit
def _gather_rows_kernel(
    x: tl.tensor, tokens: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_launch_and_wait(USE_PDL)
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(x + tl.load(tokens + place).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + place * WIDTH + columns, row, columns < WIDTH)


def _tiling(x: Tensor, weight: PackedWeight, split_cycles: float | None) -> Tiling | None:
    if not (0 < len(x) < MIN_ROWS_FOR_CUBLAS and hopper_matmul.supports(weight, x.dtype)):
        return None
    return hopper_matmul.dense_tiling(len(x), weight.outputs, weight.columns // BLOCK, num_sms(x.device), split_cycles)


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if not (tiling := _tiling(x, weight, SUM_CYCLES)):
        return gpu.matmul(x, weight, bias)
    out = x.new_empty(len(x), tiling.split_k, weight.outputs)
    hopper_matmul.dense_matmul(gpu.in_order(x, weight), weight, bias, None, out.transpose(0, 1), tiling)
    if tiling.split_k == 1:
        return out[:, 0]
    return sum_pairs(out.flatten(0, 1), x.new_empty(len(x), weight.outputs), add=False)


def silu_gated(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if not (tiling := _tiling(x, weight, None)):
        return gpu.silu_gated(x, weight, bias)
    out = x.new_empty(1, len(x), weight.outputs // 2)
    hopper_matmul.dense_matmul(gpu.in_order(x, weight), weight, bias, PLAIN_MLP, out, tiling)
    return out[0]


def partial_sums(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if not (tiling := _tiling(x, weight, 0)):
        return gpu.partial_sums(x, weight, bias)
    out = x.new_empty(tiling.split_k, len(x), weight.outputs)
    hopper_matmul.dense_matmul(gpu.in_order(x, weight), weight, bias, None, out, tiling)
    return out


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    residual: Tensor | None = None,
    mlp: ExpertMlp = PLAIN_MLP,
) -> Tensor:
    if mlp.held or not all(each.order is None and hopper_matmul.supports(each, x.dtype) for each in (gate_up, down)):
        return gpu.fused_moe(x, topk_ids, topk_weights, gate_up, down, residual, mlp)
    x, pairs, experts = x.contiguous(), topk_ids.numel(), len(down.values)
    by_row = len(x) <= MAX_TOKENS_TO_COPY_BY_ROW
    load = FEW_ROWS if by_row else MAX_ROWS, pairs, experts
    first, second = (
        hopper_matmul.expert_tiling(*load, each.outputs, each.columns // BLOCK, num_sms(x.device))
        for each in (gate_up, down)
    )
    ranges, tokens, places = sort_pairs(topk_ids, experts)
    inner, pair_outputs = x.new_empty(pairs + EXPERT_BOX_ROWS, down.inputs), x.new_empty(pairs, down.outputs)
    inputs, rows = (x, tokens) if by_row else (gather_rows(x, tokens), None)
    hopper_matmul.experts_matmul(inputs, gate_up, mlp.gate_up_bias, mlp, ranges, rows, inner, first)
    hopper_matmul.experts_matmul(inner, down, mlp.down_bias, None, ranges, None, pair_outputs, second)
    return sum_sorted(pair_outputs, places, topk_weights, residual)


def gather_rows(x: Tensor, tokens: Tensor) -> Tensor:
    width, out = x.shape[1], x.new_empty(len(tokens) + EXPERT_BOX_ROWS, x.shape[1])
    _gather_rows_kernel[(len(tokens),)](x, tokens, out, width, triton.next_power_of_2(width), **pdl_options(x.device))
    return out
