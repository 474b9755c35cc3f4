"""Runs the chosen experts, with the kernels that suit the number of tokens."""

import functools

import torch
from torch import Tensor

from vattn.workers.kernels.capabilities import has_hopper_kernels
from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.fp8 import Fp8Weight
from vattn.workers.kernels.hopper import expert_matmul, skinny_experts
from vattn.workers.kernels.triton_ops.moe import matvec
from vattn.workers.kernels.triton_ops.moe.grouped import grouped_experts
from vattn.workers.kernels.triton_ops.moe.operands import unpacked
from vattn.workers.kernels.triton_ops.moe.sorted_pairs import sorted_experts
from vattn.workers.kernels.triton_ops.moe.tiles import TILES, TILES_HOPPER, Matvec, Skinny, Sorted, Tiles


def tile_table(pairs: int, down: Tensor | Fp8Weight, mlp: ExpertMlp = PLAIN_MLP) -> dict[float, Tiles]:
    values = unpacked(down).values
    is_plain = (
        mlp.activation in expert_matmul.ACTIVATIONS and mlp.gate_up_bias is mlp.down_bias is None and not mlp.held
    )
    suits_hopper = is_plain and has_hopper_kernels(values.device) and expert_matmul.supports(values, pairs)
    return (
        _hopper_table(values.dtype, mlp.activation, *values.shape[1:]) if suits_hopper else TILES[values.element_size()]
    )


@functools.cache
def _hopper_table(dtype: torch.dtype, activation: str, width: int, inner: int) -> dict[float, Tiles]:
    """Starts compiling every row's kernels, side by side. The warm-up may have no step that is large enough for one."""
    for tiles in TILES_HOPPER.values():
        if isinstance(tiles, Sorted):
            expert_matmul.kernel_for(dtype, tiles.gate_up, activation)
            expert_matmul.kernel_for(dtype, tiles.down, None)
    for inputs in width, inner:
        skinny_experts.kernel_for(dtype, skinny_experts.stage_row_bytes(inputs))
    return TILES_HOPPER


def choose_tiles(tokens: int, choices: int, down: Tensor | Fp8Weight, mlp: ExpertMlp = PLAIN_MLP) -> Tiles:
    experts, width, inner = unpacked(down).values.shape

    def suits(limit: float, tiles: Tiles) -> bool:
        if isinstance(tiles, Matvec):
            return tokens <= tiles.max_tokens and matvec.supports(width, inner, choices)
        if isinstance(tiles, Skinny):
            return tokens == 1 and choices <= skinny_experts.MAX_CHOICES
        return tokens * choices <= limit * mlp.total_experts(experts)

    return next(tiles for limit, tiles in tile_table(tokens * choices, down, mlp).items() if suits(limit, tiles))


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
    weights = unpacked(gate_up).values, unpacked(down).values
    if isinstance(tiles, Skinny):
        return skinny_experts.skinny_experts(x, topk_ids, topk_weights, *weights, residual, mlp.activation == "gelu")
    if isinstance(tiles, Sorted):
        return sorted_experts(x, topk_ids, topk_weights, *weights, residual, mlp.activation, tiles)
    return grouped_experts(x, topk_ids, topk_weights, gate_up, down, residual, mlp, tiles)
