"""Linear layers on Hopper, where our own kernels take the matmuls that they are quicker at than cuBLAS."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vattn.workers.kernels.fp8 import Fp8Activations, Fp8Weight
from vattn.workers.kernels.hopper.skinny_matmul import MAX_SKINNY_ROWS, DeferredNorm, SkinnyMatmul
from vattn.workers.kernels.hopper.tiled_matmul import TiledMatmul
from vattn.workers.layers.linear import Linear, RmsNorm
from vattn.workers.layers.quant.fp8 import Fp8Linear
from vattn.workers.shard import Shard


@dataclass(frozen=True)
class DeferringNorm(RmsNorm):
    """It leaves a few rows for the matmul to norm."""

    for_more: RmsNorm

    def __call__(self, x: Tensor, parts: Tensor | None = None) -> Any:
        return (
            DeferredNorm(x, self.weight, self.eps)
            if len(x) <= MAX_SKINNY_ROWS and parts is None
            else self.for_more(x, parts)
        )


def _few(x: Tensor | DeferredNorm | Fp8Activations) -> bool:
    return isinstance(x, DeferredNorm) or (isinstance(x, Tensor) and len(x) <= MAX_SKINNY_ROWS)


class OwnKernels(Linear):
    """Goes before the kind of layer that takes all other matmuls."""

    def _take(self, dtype: torch.dtype, weight: Tensor, scales: Tensor | None = None) -> None:
        self._thin, self._wide = SkinnyMatmul(dtype, weight, scales), TiledMatmul(dtype, weight, scales)

    def fed_by(self, norm: RmsNorm) -> RmsNorm:
        # The kernel applies the norm's weight before its divisor, which float16 has not the range for.
        fitted = super().fed_by(norm)
        return DeferringNorm(norm.weight, norm.eps, fitted) if norm.weight.dtype == torch.bfloat16 else fitted

    def __call__(self, x: Any) -> Tensor:
        return self._thin(x) if _few(x) else super().__call__(x)

    def gated(self, x: Any) -> Tensor:
        if _few(x):
            return self._thin(x, gated=True)
        values, scales = (x.values, x.scales) if isinstance(x, Fp8Activations) else (x, None)
        tiling = self._wide.tiling_for(values, gated=True)
        return self._wide(values, tiling, gated=True, scales=scales) if tiling else super().gated(x)

    def onto(self, residual: Tensor, x: Any, shard: Shard) -> Tensor | None:
        if not _few(x) or shard.size > 1:
            return super().onto(residual, x, shard)
        self._thin(x, residual=residual)
        return None


class HopperLinear(OwnKernels):
    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight, None)
        self._take(weight.dtype, weight)

    def onto(self, residual: Tensor, x: Any, shard: Shard) -> Tensor | None:
        tiling = shard.size == 1 and self._wide.tiling_for(x, gated=False)
        return self._wide(x, tiling, gated=False) if tiling else super().onto(residual, x, shard)


class HopperFp8Linear(OwnKernels, Fp8Linear):
    def __init__(self, matrix: Fp8Weight, dtype: torch.dtype) -> None:
        super().__init__(matrix, None)
        self._take(dtype, matrix.values, matrix.scales)
