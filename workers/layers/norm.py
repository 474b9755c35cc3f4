"""RMS normalisation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.kernels.dispatch import fp8_kernels_for, kernels_for
from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS, Fp8Activations
from vattn.workers.kernels.hopper.skinny_matmul import DeferredNorm
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred, Residual, computed


@dataclass(slots=True)
class Normed(Deferred):
    """The norm of x. Its kernel first adds any partial sums to x, in place."""

    x: Tensor
    weight: Tensor
    eps: float
    partial_sums: Tensor | None = None
    rounded_weight: Tensor | None = None  # a float32 weight in the model's dtype, for the matmul of a few rows

    def __len__(self) -> int:
        return self.x.shape[0]

    def compute(self) -> Tensor:
        partial_sums, self.partial_sums = self.partial_sums, None
        return kernels_for(self.x.device).rms_norm(self.x, self.weight, self.eps, partial_sums)

    def add_to_residual(self, residual: Tensor) -> None:
        self.add_to(residual)

    def add_to(
        self, residual: Tensor, scale: Tensor | None = None, next_weights: Tensor | None = None
    ) -> Tensor | None:
        """The kernel `add_norm`, which can also scale the sum and apply the norms that read it next."""
        assert self.partial_sums is None
        return kernels_for(self.x.device).add_norm(residual, self.x, self.weight, self.eps, scale, next_weights)

    def __add__(self, other: "Normed") -> Tensor:
        assert self.partial_sums is other.partial_sums is None
        return kernels_for(self.x.device).sum_of_norms(self.x, self.weight, other.x, other.weight, self.eps)

    def compute_for_fp8(self) -> Tensor | Fp8Activations:
        if len(self) <= MAX_UNQUANTIZED_ROWS or self.partial_sums is not None:
            return self.compute()
        return fp8_kernels_for(self.x.device).rms_norm_quantize(self.x, self.weight, self.eps)

    def compute_for_skinny_matmul(self) -> Tensor | DeferredNorm:
        # That kernel multiplies by the norm's weight before it divides by the RMS, which could overflow float16.
        weight = self.weight if self.rounded_weight is None else self.rounded_weight
        if weight.dtype != torch.bfloat16 or self.partial_sums is not None:
            return self.compute()
        return DeferredNorm(self.x, weight, self.eps)


class RmsNorm:
    def __init__(
        self,
        context: LayerContext,
        name: str,
        offset: float = 0,
        may_round: bool = False,
        width: int | None = None,
        eps: float | None = None,
    ) -> None:
        """It scales by `offset` plus the stored weight. Such a sum is held in float32, as 16 bits would round it.

        With `may_round`, Hopper's matmul of a few rows gets the rounded sum, so that it can apply the norm itself.
        `width` and `eps` are the model's by default.
        """
        width = width or context.config.hidden_size
        source = Source(f"{name}.weight", (width,), range(width), offset=offset, dummy_value=1)
        self._weight = context.quant.declare_tensor(Parameter([source], torch.float32 if offset else None))
        self._rounded_weight = context.quant.declare_tensor(Parameter([source])) if may_round else None
        self._eps = eps or context.config.norm_eps

    def __call__(self, x: Residual | Activations) -> Normed:
        if isinstance(x, Residual):
            return Normed(x.tensor, self._weight, self._eps, x.take_partial_sums(), self._rounded_weight)
        return Normed(computed(x), self._weight, self._eps, None, self._rounded_weight)
