"""Norms, and linear layers with the steps after them that a kernel can fold in."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.checkpoint.weights import Weights
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.kernels.fp8 import Fp8Weight
from vattn.workers.shard import Shard


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, parts: Tensor | None = None) -> Tensor:
        """`parts` are what `Linear.onto` left to add to x."""
        return kernels_for(x.device).rms_norm(x, self.weight, self.eps, parts)


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, keep: bool = False) -> None:
        """`weight` is [out, in]. Unless told to `keep` it, a CPU holds a rearranged copy in its place."""
        # Torch gives float32 to its BLAS, which is two to three times slower than oneDNN on AMD processors.
        self._one_dnn = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, None) if self._one_dnn and not keep else weight
        self._bias = bias

    def fed_by(self, norm: RmsNorm) -> RmsNorm:
        """The norm, in a form that suits this layer, which alone reads its result."""
        return norm

    def __call__(self, x: Tensor) -> Tensor:
        if self._one_dnn:
            y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
            return y
        return F.linear(x, self._weight, self._bias)

    def gated(self, x: Tensor) -> Tensor:
        """The first half of self(x), through SiLU, times its second."""
        return kernels_for(x.device).silu_mul(self(x))

    def onto(self, residual: Tensor, x: Tensor, shard: Shard) -> Tensor | None:
        """Add self(x), summed over the ranks, to `residual` in place; or return it in parts, for the next norm."""
        if shard.size > 1 or self._one_dnn or self._bias is not None:
            return shard.all_reduce(self(x))[None]
        residual.addmm_(x, self._weight.T)
        return None


def linear(weight: Tensor, bias: Tensor | None = None, keep: bool = False) -> Linear:
    """The kind that is quickest for these weights, on their device."""
    if _suits_hopper(weight, bias, weight.dtype):
        from vattn.workers.layers.hopper import HopperLinear  # it builds on this module

        return HopperLinear(weight)
    return Linear(weight, bias, keep)


def split_outputs(weights: Weights, inputs: int, parts: dict[str, tuple[int, range]], bias: bool) -> Linear:
    """Several projections of one input as one matmul. `parts` gives each one's outputs: all, and this rank's."""
    sizes = [len(part) for _, part in parts.values()]

    def joined(kind: str, *columns: int) -> Tensor:
        whole = weights.empty((sum(sizes), *columns))
        for rows, (name, (total, part)) in zip(whole.split(sizes), parts.items(), strict=True):
            weights.fill(rows, f"{name}.{kind}", (total, *columns), part)
        return whole

    if matrix := weights.empty_fp8([f"{name}.weight" for name in parts], (sum(sizes), inputs)):
        for rows, (name, (total, part)) in zip(matrix.split(sizes), parts.items(), strict=True):
            weights.fill_fp8(rows, f"{name}.weight", (total, inputs), part)
        return _in_fp8(matrix, joined("bias") if bias else None, weights.dtype)
    return linear(joined("weight", inputs), joined("bias") if bias else None)


def split_inputs(weights: Weights, name: str, shape: tuple[int, int], part: range, bias: bool, shard: Shard) -> Linear:
    """A projection of this rank's `part` of the inputs, for `Linear.onto`."""
    once = weights.get(f"{name}.bias", shape[:1]) if bias and shard.rank == 0 else None
    if matrix := weights.empty_fp8([f"{name}.weight"], (shape[0], len(part)), part.start):
        weights.fill_fp8(matrix, f"{name}.weight", shape, part, dim=1)
        return _in_fp8(matrix, once, weights.dtype)
    return linear(weights.get(f"{name}.weight", shape, part, dim=1), once)


def _suits_hopper(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    whole = weight.shape[1] * weight.element_size() % 64 == 0
    return is_hopper(weight.device) and bias is None and dtype.itemsize == 2 and whole and weight.numel() > 0


def _in_fp8(matrix: Fp8Weight, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    if not matrix.group_size and _suits_hopper(matrix.values, bias, dtype):
        from vattn.workers.layers.hopper import HopperFp8Linear

        return HopperFp8Linear(matrix, dtype)
    from vattn.workers.layers.quant.fp8 import Fp8Linear  # it builds on this module

    return Fp8Linear(matrix, bias)
