"""Runs the chosen experts, with the kernels that suit the number of tokens."""

import functools

import torch
from torch import Tensor

from vattn.workers.kernels.capabilities import has_hopper_kernels
from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.fp8 import Fp8Weight
from vattn.workers.kernels.hopper import expert_matmul
from vattn.workers.kernels.triton_ops.moe import matvec
from vattn.workers.kernels.triton_ops.moe.grouped import grouped_experts
from vattn.workers.kernels.triton_ops.moe.operands import unpacked
from vattn.workers.kernels.triton_ops.moe.sorted_pairs import sorted_experts
from vattn.workers.kernels.triton_ops.moe.tiles import TILES, TILES_HOPPER, Matvec, Sorted, Tiles


def tile_table(pairs: int, down: Tensor | Fp8Weight, mlp: ExpertMlp = PLAIN_MLP) -> dict[float, Tiles]:
    values = unpacked(down).values
    is_plain = (
        mlp.activation in expert_matmul.ACTIVATIONS and mlp.gate_up_bias is mlp.down_bias is None and not mlp.held
    )
    suits_hopper = is_plain and has_hopper_kernels(values.device) and expert_matmul.supports(values, pairs)
    return _hopper_table(values.dtype, mlp.activation) if suits_hopper else TILES[values.element_size()]


@functools.cache
def _hopper_table(dtype: torch.dtype, activation: str) -> dict[float, Tiles]:
    """Starts compiling every row's kernels, side by side. The warm-up may have no step that is large enough for one."""
    for tiles in TILES_HOPPER.values():
        if isinstance(tiles, Sorted):
            expert_matmul.kernel_for(dtype, tiles.gate_up, activation)
            expert_matmul.kernel_for(dtype, tiles.down, None)
    return TILES_HOPPER


def choose_tiles(tokens: int, choices: int, down: Tensor | Fp8Weight, mlp: ExpertMlp = PLAIN_MLP) -> Tiles:
    experts, width, inner = unpacked(down).values.shape
    return next(
        tiles
        for limit, tiles in tile_table(tokens * choices, down, mlp).items()
        if (
            tokens <= tiles.max_tokens and matvec.supports(width, inner, choices)
            if isinstance(tiles, Matvec)
            else tokens * choices <= limit * mlp.total_experts(experts)
        )
    )


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor | Fp8Weight,
    down: Tensor | Fp8Weight,
    residual: Tensor | None = None,
    mlp: ExpertMlp = PLAIN_MLP,
    tiles: Tiles | None = None,
) -> Tensor:
    """`tiles` replaces the table's choice, for benchmarks and tests."""
    tiles = tiles or choose_tiles(len(x), topk_ids.shape[1], down, mlp)
    if isinstance(tiles, Matvec):
        return matvec.matvec_experts(x, topk_ids, topk_weights, gate_up, down, residual, mlp, tiles)
    if isinstance(tiles, Sorted):
        weights = unpacked(gate_up).values, unpacked(down).values
        return sorted_experts(x, topk_ids, topk_weights, *weights, residual, mlp.activation, tiles)
    return grouped_experts(x, topk_ids, topk_weights, gate_up, down, residual, mlp, tiles)
