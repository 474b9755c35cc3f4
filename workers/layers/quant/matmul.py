"""What a quantisation method gives the layers: the means to multiply by weights in its format."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor

from vattn.workers.kernels.capabilities import has_hopper_kernels
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.fp8 import Fp8Activations
from vattn.workers.layers.deferred import Activations
from vattn.workers.shard import Shard


class ExpertsMatmul(Protocol):
    def __call__(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        residual: Tensor | None = None,
        mlp: ExpertMlp = PLAIN_MLP,
    ) -> Tensor:
        """This rank's share of each token's weighted sum of its experts, added in place to `residual` if given."""


class Matmul(ABC):
    """x @ weight.T + bias, on one rank. A subclass overrides the other methods if it has fused kernels for them."""

    @abstractmethod
    def __call__(self, x: Activations) -> Tensor: ...

    def silu_gated(self, x: Activations, for_fp8: bool) -> Tensor | Fp8Activations:
        """The first half of the outputs, through SiLU, times the second. It may be quantised only `for_fp8`."""
        gate_up = self(x)
        return kernels_for(gate_up.device).silu_mul(gate_up)

    def gelu_gated(self, x: Activations) -> Tensor:
        """The same with GELU."""
        gate_up = self(x)
        return kernels_for(gate_up.device).gelu_mul(gate_up)

    def partial_sums(self, x: Activations) -> Tensor:
        """[any number, rows, outputs], which add up to the result."""
        return self(x)[None]

    def add_to_residual(self, residual: Tensor, x: Activations, shard: Shard) -> Tensor | None:
        """Add the ranks' results to `residual` in place, or else return partial sums for the next norm to add."""
        return shard.all_reduce(self(x))[None]


def suits_hopper_kernels(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether our own matmul kernels can take this weight, with activations of `dtype`."""
    aligned = weight.shape[1] * weight.element_size() % 64 == 0
    return has_hopper_kernels(weight.device) and dtype.itemsize == 2 and aligned and weight.numel() > 0
