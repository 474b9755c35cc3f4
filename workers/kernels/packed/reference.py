"""The kernels for 4-bit weights, in plain torch."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.kernels import reference
from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.packed.layout import PackedWeight


class PackedKernels(Protocol):
    """This module, gpu.py or hopper.py."""

    def matmul(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor: ...

    def silu_gated(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor: ...

    def partial_sums(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor: ...

    def fused_moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        residual: Tensor | None = None,
        mlp: ExpertMlp = PLAIN_MLP,
    ) -> Tensor: ...


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.dequantize().to(x.dtype), bias)


def silu_gated(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    return reference.silu_mul(matmul(x, weight, bias))


def partial_sums(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """[any number, rows, outputs], which add up to `matmul`'s result."""
    return matmul(x, weight, bias)[None]


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    residual: Tensor | None = None,
    mlp: ExpertMlp = PLAIN_MLP,
) -> Tensor:
    def wide(weight: PackedWeight) -> Tensor:
        return torch.stack([weight[expert].dequantize() for expert in range(len(weight.values))]).to(x.dtype)

    return reference.fused_moe(x, topk_ids, topk_weights, wide(gate_up), wide(down), residual, mlp)
