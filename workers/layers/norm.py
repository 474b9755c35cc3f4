"""RMS normalisation."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.kernels.dispatch import fp8_kernels_for, kernels_for
from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS, Fp8Activations
from vattn.workers.kernels.hopper.skinny_matmul import DeferredNorm
from vattn.workers.kernels.norm_operands import SumOfNorms
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred, PendingUpdate, Residual, computed


@dataclass(slots=True)
class Normed(Deferred):
    """The norm of x. Its kernel first adds what is pending to x, in place."""

    x: Tensor
    weight: Tensor
    eps: float
    pending: Tensor | PendingUpdate | None = None
    rounded_weight: Tensor | None = None  # a float32 weight in the model's dtype, for the matmul of a few rows

    def __len__(self) -> int:
        return self.x.shape[0]

    def compute(self) -> Tensor:
        pending, self.pending = self.pending, None
        if not isinstance(pending, PendingUpdate):
            return kernels_for(self.x.device).rms_norm(self.x, self.weight, self.eps, pending)
        normed = pending.add_to(self.x, self.weight[None])
        assert normed is not None
        return normed[0]

    def compute_for_fp8(self) -> Tensor | Fp8Activations:
        if len(self) <= MAX_UNQUANTIZED_ROWS or self.pending is not None:
            return self.compute()
        return fp8_kernels_for(self.x.device).rms_norm_quantize(self.x, self.weight, self.eps)

    def compute_for_skinny_matmul(self) -> Tensor | DeferredNorm:
        # That kernel multiplies by the norm's weight before it divides by the RMS, which could overflow float16.
        weight = self.weight if self.rounded_weight is None else self.rounded_weight
        if weight.dtype != torch.bfloat16 or self.pending is not None:
            return self.compute()
        return DeferredNorm(self.x, weight, self.eps)


def _declare_weight(context: LayerContext, name: str, offset: float, width: int, rounded: bool = False) -> Tensor:
    source = Source(f"{name}.weight", (width,), range(width), offset=offset, dummy_value=1)
    return context.quant.declare_tensor(Parameter([source], torch.float32 if offset and not rounded else None))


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
        self._weight = _declare_weight(context, name, offset, width)
        self._rounded_weight = _declare_weight(context, name, offset, width, rounded=True) if may_round else None
        self._eps = eps or context.config.norm_eps

    def __call__(self, x: Residual | Activations) -> Normed:
        if isinstance(x, Residual):
            return Normed(x.tensor, self._weight, self._eps, x.take_pending(), self._rounded_weight)
        return Normed(computed(x), self._weight, self._eps, None, self._rounded_weight)


@dataclass(slots=True)
class NormedOutput(PendingUpdate):
    output: Tensor | SumOfNorms  # a tensor holds partial sums
    weight: Tensor
    eps: float
    scale: Tensor | None = None

    def add_to(self, residual: Tensor, next_weights: Tensor | None = None) -> Tensor | None:
        add_norm = kernels_for(residual.device).add_norm
        return add_norm(residual, self.output, self.weight, self.eps, self.scale, next_weights)

    def then_scale_residual(self, scale: Tensor) -> Self:
        """After the addition, the residual is multiplied by the one number in `scale`."""
        return replace(self, scale=scale)

    def __add__(self, other: Self) -> SumOfNorms:
        assert isinstance(self.output, Tensor)
        assert isinstance(other.output, Tensor)
        return SumOfNorms(self.output, self.weight, other.output, other.weight)


class OutputNorm:
    """A norm between a layer and the residual, as Gemma has. It and the norms around it have the model's eps."""

    def __init__(self, context: LayerContext, name: str, offset: float = 0) -> None:
        self._weight = _declare_weight(context, name, offset, context.config.hidden_size)
        self._eps = context.config.norm_eps

    def __call__(self, x: Activations | SumOfNorms) -> NormedOutput:
        if isinstance(x, Tensor):
            return NormedOutput(x[None], self._weight, self._eps)
        return NormedOutput(x.compute_partial_sums() if isinstance(x, Deferred) else x, self._weight, self._eps)
