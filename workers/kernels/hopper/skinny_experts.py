"""Launches csrc/skinny_matmul.cu on the experts that one token has chosen.

The first launch treats their gate and up matrices as one tall matrix, and scales each expert's activations by its
routing weight. The second treats their down matrices as one wide matrix, so the weighted sum is part of the product.
"""

import functools

import torch
from torch import Tensor

from vattn.kvmem.geometry import round_up
from vattn.workers.kernels.hopper.compiler import Kernel
from vattn.workers.kernels.hopper.operands import gating, tensor_map
from vattn.workers.kernels.hopper.skinny_matmul import CONSUMER_WARPS, TILE_K, blocks_for, build_kernel

MAX_CHOICES = 32  # a warp loads their ids


def stage_row_bytes(inputs: int) -> int:
    """Cuts a row of 16-bit weights into equal steps, so that the last is not mostly padding."""
    steps = -(-inputs // TILE_K)
    return round_up(2 * -(-inputs // steps), 64 * CONSUMER_WARPS)


@functools.cache
def kernel_for(dtype: torch.dtype, k_bytes: int) -> Kernel:
    return build_kernel(dtype, dtype, 1, k_bytes, max_choices=MAX_CHOICES)


def skinny_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    residual: Tensor | None,
    gelu: bool,
) -> Tensor:
    """x is [1, width]. The weights must be ones that expert_matmul.py `supports`."""
    choices, inner = topk_ids.shape[1], down.shape[2]
    activated, out = x.new_empty(choices, inner), x.new_empty(x.shape) if residual is None else residual

    def launch(x: Tensor, weight: Tensor, out: Tensor, gated: bool) -> None:
        inputs, expert_rows = weight.shape[2], weight.shape[1]
        k_bytes = stage_row_bytes(inputs)
        x_map, weight_map = tensor_map(x, 1, k_bytes), tensor_map(weight.flatten(0, 1), 8, k_bytes)
        shape, no_norm_map, no_eps, no_bias = (1, out.numel(), 2 * inputs), x_map, 0.0, None
        operands = x_map, weight_map, no_norm_map, topk_weights, no_bias, out
        fusions = False, gating(gated, gelu), out is residual, no_eps
        blocks = blocks_for(out.numel() * (1 + gated), x.device)
        kernel_for(x.dtype, k_bytes)(blocks, *operands, *shape, *fusions, topk_ids, choices, expert_rows)

    launch(x.contiguous(), gate_up, activated, True)
    launch(activated, down, out, False)
    return out
