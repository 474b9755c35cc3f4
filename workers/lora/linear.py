"""A linear layer that adds each token's LoRA adapter to the product of the base weights, whatever their format."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.kernels.fp8 import Fp8Activations
from vattn.workers.layers.deferred import Activations, computed
from vattn.workers.layers.quant.matmul import Matmul
from vattn.workers.lora import operands
from vattn.workers.lora.operands import LoraOperands
from vattn.workers.shard import Shard
from vattn.workers.spec.weights.lora import LinearShape


class LoraMatmul(Matmul):
    """In a step without adapters it is the base matmul, with all its fused kernels.

    The ranks split an adapter as they do the weight, so it needs no collective of its own.
    """

    def __init__(self, base: Matmul, weight: Parameter, weights: Weights) -> None:
        self._base, self._sources = base, weight.sources
        weights.declare(weight, self._take_factors)
        modules = tuple(dict.fromkeys(source.name for source in weight.sources))
        self.shape = LinearShape(modules, inputs=weight.shape[1], outputs=weight.shape[0])
        owners = [modules.index(source.name) for source in weight.sources for _ in range(source.rows)]
        self.module_of_column = weights.empty((len(owners),), torch.int32).copy_(torch.tensor(owners))
        self.module_alignment = math.gcd(*(source.rows for source in weight.sources))
        self.step_operands: Callable[[], LoraOperands | None] = lambda: None
        self._add_lora, self._gated_with_lora = operands.add_lora, operands.gated_with_lora
        if weights.device.type == "cuda":
            from vattn.workers.lora import kernels  # late, since it loads Triton

            self._add_lora, self._gated_with_lora = kernels.add_lora, kernels.gated_with_lora

    def __call__(self, x: Activations) -> Tensor:
        if not (lora := self.step_operands()):
            return self._base(x)
        out = self._base(x := computed(x))
        self._add_lora(out, x, lora)
        return out

    def silu_gated(self, x: Activations, for_fp8: bool) -> Tensor | Fp8Activations:
        if not (lora := self.step_operands()):
            return self._base.silu_gated(x, for_fp8)
        return self._gated_with_lora(self._base(x := computed(x)), x, lora, "silu")

    def gelu_gated(self, x: Activations) -> Tensor:
        if not (lora := self.step_operands()):
            return self._base.gelu_gated(x)
        return self._gated_with_lora(self._base(x := computed(x)), x, lora, "gelu")

    def partial_sums(self, x: Activations) -> Tensor:
        if not (lora := self.step_operands()):
            return self._base.partial_sums(x)
        partial_sums = self._base.partial_sums(x := computed(x))
        self._add_lora(partial_sums[0], x, lora)
        return partial_sums

    def add_to_residual(self, residual: Tensor, x: Activations, shard: Shard) -> Tensor | None:
        if not (lora := self.step_operands()):
            return self._base.add_to_residual(residual, x, shard)
        if shard.size > 1:
            return super().add_to_residual(residual, x, shard)
        partial_sums = self._base.add_to_residual(residual, x := computed(x), shard)
        self._add_lora(residual, x, lora)
        return partial_sums

    def pack(self, tensors: Mapping[str, Tensor], rank: int, out: Tensor) -> None:
        """Write this rank's part of an adapter's whole tensors into `out`, which holds zeros."""
        modules, inputs, outputs = self.shape
        a = out[: len(modules) * rank * inputs].view(-1, rank, inputs)
        b = out[a.numel() :][: rank * outputs].view(rank, outputs).split([each.rows for each in self._sources], 1)
        for source, columns in zip(self._sources, b, strict=True):
            if f"{source.name}.A" not in tensors:
                continue
            own_a, own_b = tensors[f"{source.name}.A"], tensors[f"{source.name}.B"]
            own_a, own_b = (source.part_of(own_a), own_b) if source.dim else (own_a, source.part_of(own_b))
            a[modules.index(source.name), : len(own_a)] = own_a
            columns[: len(own_a)] = own_b.T * source.factor

    def _take_factors(self, sources: Sequence[Source]) -> None:
        """Loading may scale a weight, and then the adapter must be scaled with it."""
        self._sources = sources
