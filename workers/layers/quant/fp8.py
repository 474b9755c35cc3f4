"""Linear layers with FP8 weights. Their input is `Fp8Activations` in place of a tensor, unless the rows are few."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vattn.workers.kernels.dispatch import fp8_kernels_for
from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS, Fp8Activations, Fp8Weight
from vattn.workers.layers.linear import Linear, RmsNorm
from vattn.workers.shard import Shard


@dataclass(frozen=True)
class NarrowingNorm(RmsNorm):
    def __call__(self, x: Tensor, parts: Tensor | None = None) -> Any:
        if len(x) <= MAX_UNQUANTIZED_ROWS or parts is not None:
            return super().__call__(x, parts)
        return fp8_kernels_for(x.device).rms_norm_quantize(x, self.weight, self.eps)


class Fp8Linear(Linear):
    def __init__(self, matrix: Fp8Weight, bias: Tensor | None) -> None:
        self._matrix, self._bias = matrix, bias
        self._kernels = fp8_kernels_for(matrix.values.device)
        self.feeds_fp8 = False  # with what `gated` returns

    def fed_by(self, norm: RmsNorm) -> RmsNorm:
        return NarrowingNorm(norm.weight, norm.eps)

    def __call__(self, x: Tensor | Fp8Activations) -> Tensor:
        return self._kernels.matmul(self._narrowed(x), self._matrix, self._bias)

    def gated(self, x: Tensor | Fp8Activations) -> Any:
        x = self._narrowed(x)
        if isinstance(x, Fp8Activations) and self.feeds_fp8:
            return self._kernels.gated_matmul_quantize(x, self._matrix, self._bias)
        return self._kernels.matmul(x, self._matrix, self._bias, gated=True)

    def onto(self, residual: Tensor, x: Tensor | Fp8Activations, shard: Shard) -> Tensor | None:
        if shard.size > 1:
            residual += shard.all_reduce(self(x))
        else:
            self._kernels.matmul(self._narrowed(x), self._matrix, self._bias, residual=residual)
        return None

    def _narrowed(self, x: Tensor | Fp8Activations) -> Tensor | Fp8Activations:
        return x if isinstance(x, Fp8Activations) or len(x) <= MAX_UNQUANTIZED_ROWS else self._kernels.quantize(x)


def gate_before(gate_up: Linear, down: Linear) -> Linear:
    """`gate_up`, for a `down` that alone reads what its `gated` returns."""
    if isinstance(gate_up, Fp8Linear):
        gate_up.feeds_fp8 = isinstance(down, Fp8Linear)
    return gate_up
