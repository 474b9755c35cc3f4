"""Runs the chosen experts, with the kernels that suit the number of tokens."""

from torch import Tensor

from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.fp8 import Fp8Weight
from vattn.workers.kernels.triton_ops.moe import matvec
from vattn.workers.kernels.triton_ops.moe.grouped import grouped_experts
from vattn.workers.kernels.triton_ops.moe.operands import unpacked
from vattn.workers.kernels.triton_ops.moe.tiles import TILES, Grouped, Matvec


def choose_tiles(tokens: int, choices: int, down: Tensor | Fp8Weight, mlp: ExpertMlp = PLAIN_MLP) -> Matvec | Grouped:
    values = unpacked(down).values
    experts, width, inner = values.shape
    return next(
        tiles
        for limit, tiles in TILES[values.element_size()].items()
        if tokens * choices <= limit * mlp.total_experts(experts)
        and (isinstance(tiles, Grouped) or matvec.supports(width, inner, choices))
    )


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor | Fp8Weight,
    down: Tensor | Fp8Weight,
    residual: Tensor | None = None,
    mlp: ExpertMlp = PLAIN_MLP,
    tiles: Matvec | Grouped | None = None,
) -> Tensor:
    """`tiles` replaces the table's choice, for benchmarks and tests."""
    tiles = tiles or choose_tiles(len(x), topk_ids.shape[1], down, mlp)
    if isinstance(tiles, Matvec):
        return matvec.matvec_experts(x, topk_ids, topk_weights, gate_up, down, residual, mlp, tiles)
    return grouped_experts(x, topk_ids, topk_weights, gate_up, down, residual, mlp, tiles)
