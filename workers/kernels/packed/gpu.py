"""The kernels of reference.py, in Triton. One matmul serves dense layers and experts.

The weights are the tensor cores' left operand, which Hopper takes from registers, so a widened tile is never written
to memory. The grids depend only on the number of tokens, so a CUDA graph can hold them, and every sum has a fixed
order. `python -m benchmarks.packed_matmul` times them.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp, HeldExperts
from vattn.workers.kernels.packed.layout import BLOCK, PackedWeight
from vattn.workers.kernels.packed.widen import QUARTER, first_entry, widen_tile
from vattn.workers.kernels.triton_ops.activation import activated_in_eights, channels_in_eights, silu_mul
from vattn.workers.kernels.triton_ops.held_experts import held_options, is_held
from vattn.workers.kernels.triton_ops.matmul_config import MatmulConfig
from vattn.workers.kernels.triton_ops.moe.grouped import group_pairs, sum_pairs
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

GATHER_BLOCK = tl.constexpr(1024)  # columns for each program of `_gather_inputs_kernel`
WIDEN_BLOCK = tl.constexpr(64)  # channels for each program of `_widen_kernel`
# A matmul takes the first whose tile holds all its rows, or else the last.
CONFIGS = (
    MatmulConfig(16, 64, BLOCK, 4, 4),
    MatmulConfig(32, 64, BLOCK, 4, 4),
    MatmulConfig(64, 128, BLOCK, 8, 3),
    MatmulConfig(128, 128, BLOCK, 8, 3),
)
# From this many rows on, widening a dense matrix into a temporary costs little beside cuBLAS's matmul by it.
MIN_ROWS_FOR_CUBLAS = 1024
# With few tiles, most SMs would have nothing to read. So the inputs are split until the programs together have about
# this many rows of tiles, as long as each keeps some blocks.
WANTED_TILE_ROWS, MAX_SPLITS, MIN_BLOCKS_OF_SPLIT = 16384, 8, 4
MAX_SPLITS_TO_GIVE_UP = 2  # for the activation to run in the same kernel, which saves two launches


@triton.jit(do_not_specialize=["total_rows"])
def _packed_matmul_kernel(
    x: tl.tensor,  # [total_rows / ROWS_PER_INPUT, K]
    values: tl.tensor,  # this and the next two are a `PackedWeight`'s
    scales: tl.tensor,
    channel_scales: tl.tensor,
    bias: tl.tensor,  # [N], or [experts, N], or None
    row_weights: tl.tensor,  # [total_rows], which multiply the results; or None
    blocks: tl.tensor,  # for experts, this and the next are from `group_pairs`, and a row is a pair; otherwise None
    block_pairs: tl.tensor,  # if only this is None, each pair is a block, and `blocks` has their experts
    out: tl.tensor,  # [total_rows, splits, N], or half as wide with an ACTIVATION
    total_rows: tl.int32,
    row_stride: tl.int32,  # this and the next, of `out`
    split_stride: tl.int32,
    N: tl.constexpr,
    K: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,  # this and the next are an `ExpertMlp`'s, or else None
    LIMIT: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    FIRST_EXPERT: tl.constexpr,
    HELD_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    k_blocks: tl.constexpr = (K + 4 * QUARTER - 1) // (4 * QUARTER)
    block, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    width: tl.constexpr = min(GROUP_SIZE, QUARTER)  # of a tile, whose columns share a scale
    m, k = tl.arange(0, BLOCK_M), tl.arange(0, width)
    if block_pairs is not None:
        expert, rows = tl.load(blocks + 2 * block).to(tl.int64), tl.load(blocks + 2 * block + 1)
        row = tl.load(block_pairs + block * BLOCK_M + m, m < rows, 0).to(tl.int64)
    elif blocks is not None:
        expert, rows, row = tl.load(blocks + block).to(tl.int64), tl.full([], 1, tl.int32), (block + m).to(tl.int64)
        if HELD_EXPERTS:
            expert, rows = expert - FIRST_EXPERT, is_held(expert, FIRST_EXPERT, HELD_EXPERTS).to(tl.int32)
    else:
        expert, rows, row = tl.full([], 0, tl.int64), total_rows - block * BLOCK_M, (block * BLOCK_M + m).to(tl.int64)
    if rows > 0:
        gated: tl.constexpr = ACTIVATION is not None
        outputs: tl.constexpr = N // 2 if gated else N
        tile_outputs: tl.constexpr = BLOCK_N // 2 if gated else BLOCK_N
        first_n, i, is_row = tl.program_id(0) * tile_outputs, tl.arange(0, BLOCK_N), m < rows
        channel = channels_in_eights(first_n, i, outputs, ACTIVATION) if gated else (first_n + i) % N
        x_pointers = x + (row // ROWS_PER_INPUT)[:, None] * K + k[None, :]
        value_pointers = values + (expert * k_blocks * N + channel)[:, None] * QUARTER + k[None, :]
        scale_pointers = scales + first_entry(expert * k_blocks, ENCODING, GROUP_SIZE) * N + channel
        acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        # With num_stages on the loop, Triton loads the scales ahead too.
        for k_block in tl.range(split * k_blocks // splits, (split + 1) * k_blocks // splits, num_stages=STAGES):
            entries = scale_pointers + first_entry(k_block, ENCODING, GROUP_SIZE) * N
            for first_word in tl.static_range(0, QUARTER, width):
                words = tl.load(value_pointers + (k_block * (N * QUARTER) + first_word))
                for column in tl.static_range(first_word, 4 * QUARTER, QUARTER):
                    start = k_block * (4 * QUARTER) + column
                    in_x = k < (K - start if k_blocks * 4 * QUARTER > K else width)
                    x_tile = tl.load(x_pointers + start, is_row[:, None] & in_x[None, :], 0.0)
                    weights = widen_tile(words, entries, column, N, ENCODING, GROUP_SIZE, x_tile.dtype)
                    acc = tl.dot(weights, tl.trans(x_tile), acc)
        acc *= tl.load(channel_scales + expert * N + channel)[:, None]
        if bias is not None:
            acc += tl.where(split == 0, tl.load(bias + expert * N + channel).to(tl.float32), 0.0)[:, None]
        if row_weights is not None:
            acc *= tl.load(row_weights + row, is_row, 0.0)[None, :]
        result = tl.trans(acc)
        if gated:
            result = activated_in_eights(result, ACTIVATION, LIMIT)
        n = first_n + tl.arange(0, tile_outputs)[None, :]
        tl.store(out + (row * row_stride + split * split_stride)[:, None] + n, result, is_row[:, None] & (n < outputs))


@triton.jit
def _widen_kernel(
    values: tl.tensor,  # this and the next two are a `PackedWeight`'s
    scales: tl.tensor,
    channel_scales: tl.tensor,
    out: tl.tensor,  # [N, K]
    N: tl.constexpr,
    K: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    block, n = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * WIDEN_BLOCK + tl.arange(0, WIDEN_BLOCK)
    width: tl.constexpr = min(GROUP_SIZE, QUARTER)
    channel, k = n % N, tl.arange(0, width)[None, :]
    entries, factor = scales + first_entry(block, ENCODING, GROUP_SIZE) * N + channel, tl.load(channel_scales + channel)
    for first_word in tl.static_range(0, QUARTER, width):
        words = tl.load(values + (block * N + channel)[:, None] * QUARTER + first_word + k)
        for column in tl.static_range(first_word, 4 * QUARTER, QUARTER):
            weights = widen_tile(words, entries, column, N, ENCODING, GROUP_SIZE, out.dtype.element_ty)
            at = block * (4 * QUARTER) + column + k
            tl.store(out + n[:, None] * K + at, weights * factor[:, None], (n < N)[:, None] & (at < K))


@triton.jit
def _gather_inputs_kernel(
    x: tl.tensor,  # [rows / ROWS_PER_INPUT, K]
    order: tl.tensor,  # a `PackedWeight`'s
    experts: tl.tensor,  # [rows], or None
    out: tl.tensor,  # [rows, COLUMNS]
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    FIRST_EXPERT: tl.constexpr,
    HELD_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * GATHER_BLOCK + tl.arange(0, GATHER_BLOCK)
    if HELD_EXPERTS and not is_held(tl.load(experts + row), FIRST_EXPERT, HELD_EXPERTS):
        return
    if experts is not None:
        order += (tl.load(experts + row) - FIRST_EXPERT) * COLUMNS
    source = tl.load(order + column, column < COLUMNS, -1)
    gathered = tl.load(x + row // ROWS_PER_INPUT * K + source, source >= 0, 0.0)
    tl.store(out + row * COLUMNS + column, gathered, column < COLUMNS)


def _config(rows: float) -> MatmulConfig:
    return next((config for config in CONFIGS if rows <= config.block_m), CONFIGS[-1])


def in_order(
    x: Tensor, weight: PackedWeight, topk_ids: Tensor | None = None, held: HeldExperts | None = None
) -> Tensor:
    """x with its inputs in the order of the weight's columns. Experts with an order get a row for each pair."""
    if weight.order is None:
        return x.contiguous()
    out = x.new_empty(len(x) if topk_ids is None else topk_ids.numel(), weight.columns)
    _gather_inputs_kernel[(len(out), triton.cdiv(weight.columns, GATHER_BLOCK.value))](
        x.contiguous(),
        weight.order,
        topk_ids,
        out,
        K=weight.inputs,
        COLUMNS=weight.columns,
        ROWS_PER_INPUT=len(out) // len(x),
        **held_options(held),
        **pdl_options(x.device),
    )
    return out


def _widened(weight: PackedWeight, x: Tensor) -> Tensor:
    """One matrix, with x's dtype and as many columns as x has."""
    out = x.new_empty(weight.outputs, x.shape[1])
    _widen_kernel[(len(weight.values), triton.cdiv(weight.outputs, WIDEN_BLOCK.value))](
        weight.values,
        weight.scales.view(torch.int32),
        weight.channel_scales,
        out,
        N=weight.outputs,
        K=x.shape[1],
        ENCODING=weight.encoding.value,
        GROUP_SIZE=weight.group_size,
        **pdl_options(x.device),
    )
    return out


def _launch(
    x: Tensor,
    weight: PackedWeight,
    out: Tensor,  # [rows, splits, outputs]
    config: MatmulConfig,
    bias: Tensor | None = None,
    row_weights: Tensor | None = None,
    blocks: Tensor | None = None,
    block_pairs: Tensor | None = None,
    held: HeldExperts | None = None,
    activates: ExpertMlp | None = None,
) -> Tensor:
    (rows, splits, _), outputs = out.shape, weight.outputs
    row_tiles = triton.cdiv(rows, config.block_m) if blocks is None else len(blocks)
    _packed_matmul_kernel[(triton.cdiv(outputs, config.block_n), row_tiles, splits)](
        x,
        weight.values,
        weight.scales.view(torch.int32),
        weight.channel_scales,
        bias,
        row_weights,
        blocks,
        block_pairs,
        out,
        rows,
        *out.stride()[:2],
        N=outputs,
        K=x.shape[1],
        ENCODING=weight.encoding.value,
        GROUP_SIZE=weight.group_size,
        ACTIVATION=activates and activates.activation,
        LIMIT=activates and activates.limit,
        ROWS_PER_INPUT=rows // len(x),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        STAGES=config.num_stages,
        num_warps=config.num_warps,
        **held_options(held),
        **pdl_options(x.device),
    )
    return out


def _splits(rows: int, weight: PackedWeight) -> int:
    """Into how many parts the inputs are split. It is a power of two, since the sums are compiled for each number."""
    if not 0 < rows < MIN_ROWS_FOR_CUBLAS:
        return 1
    config = _config(rows)
    tile_rows = triton.cdiv(weight.outputs, config.block_n) * triton.cdiv(rows, config.block_m) * config.block_m
    most: int = min(WANTED_TILE_ROWS // tile_rows, MAX_SPLITS, len(weight.values) // MIN_BLOCKS_OF_SPLIT)
    return 1 << max(most.bit_length() - 1, 0)


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    rows, splits = len(x), _splits(len(x), weight)
    if not rows:
        return x.new_empty(0, weight.outputs)
    x = in_order(x, weight)
    if rows >= MIN_ROWS_FOR_CUBLAS:
        return F.linear(x, _widened(weight, x), bias)
    out = x.new_empty(rows, splits, weight.outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    out = _launch(x, weight, out, _config(rows), bias).flatten(0, 1)
    return sum_pairs(out, x.new_empty(rows, weight.outputs), add=False) if splits > 1 else out


def silu_gated(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if not 0 < len(x) < MIN_ROWS_FOR_CUBLAS or _splits(len(x), weight) > MAX_SPLITS_TO_GIVE_UP:
        return silu_mul(matmul(x, weight, bias))
    out = x.new_empty(len(x), 1, weight.outputs // 2)
    return _launch(in_order(x, weight), weight, out, _config(len(x)), bias, activates=PLAIN_MLP)[:, 0]


def partial_sums(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if (splits := _splits(len(x), weight)) == 1:
        return matmul(x, weight, bias)[None]
    out = x.new_empty(splits, len(x), weight.outputs, dtype=torch.float32)
    _launch(in_order(x, weight), weight, out.transpose(0, 1), _config(len(x)), bias)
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
    pairs, experts, held = topk_ids.numel(), mlp.total_experts(len(down.values)), mlp.held
    config = _config(1.5 * pairs / experts)  # many experts get more than the average
    # With very few pairs, hardly any two have one expert, and grouping them would only cost a launch.
    blocks, block_pairs = topk_ids.flatten(), None
    if 4 * pairs > experts:
        blocks, block_pairs = group_pairs(topk_ids, len(down.values), config.block_m, held)

    tables = blocks, block_pairs, held
    inner, pair_outputs = x.new_empty(pairs, 1, gate_up.outputs // 2), x.new_empty(pairs, 1, down.outputs)
    _launch(in_order(x, gate_up, topk_ids, held), gate_up, inner, config, mlp.gate_up_bias, None, *tables, mlp)
    _launch(
        in_order(inner[:, 0], down, topk_ids, held), down, pair_outputs, config, mlp.down_bias, topk_weights, *tables
    )
    out = x.new_empty(x.shape) if residual is None else residual
    return sum_pairs(pair_outputs[:, 0], out, residual is not None, topk_ids, held)
