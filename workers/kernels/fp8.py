"""The FP8 (e4m3) kernels. `reference` defines them in plain torch and runs on a CPU; `fused` is Triton and cuBLAS.

A few rows take as long as reading the weights does, so they stay in 16 bits. More are narrowed too, each with a
scale of its own, by the kernel that makes them if it can.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-30  # stands in for the largest magnitude in a row of zeros
MAX_UNQUANTIZED_ROWS = 16


@dataclass(frozen=True)
class Fp8Weight:
    values: Tensor  # [..., outputs, inputs]
    scales: Tensor  # [..., groups, outputs] in float32
    group_size: int = 0  # inputs that share a scale: 32, 64 or 128; 0 for all

    def __getitem__(self, expert: int) -> "Fp8Weight":
        return Fp8Weight(self.values[expert], self.scales[expert], self.group_size)

    def split(self, sizes: list[int]) -> list["Fp8Weight"]:
        """Views of so many outputs each."""
        pairs = zip(self.values.split(sizes, -2), self.scales.split(sizes, -1), strict=True)
        return [Fp8Weight(*pair, self.group_size) for pair in pairs]

    def dequantize(self) -> Tensor:
        """In float32."""
        scales, inputs = self.scales.mT, self.values.shape[-1]
        return self.values.float() * (
            scales.repeat_interleave(self.group_size, -1)[..., :inputs] if self.group_size else scales
        )


@dataclass(frozen=True)
class Fp8Activations:
    """Narrowed activations."""

    values: Tensor  # [rows, width]
    scales: Tensor  # [rows, 1] in float32
    dtype: torch.dtype  # that they had, and that a matmul's result has
