"""Weights and activations in FP8 (e4m3), with their scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-30  # stands in for the largest magnitude of a row of zeros, so that no scale is zero

# A matmul of up to this many rows takes as long as reading its weights does, so the rows stay in 16 bits (W8A16).
# More rows are quantised too (W8A8), where possible by the kernel that produces them.
MAX_UNQUANTIZED_ROWS = 16


@dataclass(frozen=True)
class Fp8Weight:
    """A weight matrix, or one for each expert. Each output channel has a scale for each group of its inputs."""

    values: Tensor  # [..., outputs, inputs]
    scales: Tensor  # [..., groups, outputs] in float32
    group_size: int = 0  # inputs that share a scale: 32, 64 or 128; 0 if all do

    def __getitem__(self, expert: int) -> "Fp8Weight":
        return Fp8Weight(self.values[expert], self.scales[expert], self.group_size)

    def split(self, sizes: list[int]) -> list["Fp8Weight"]:
        """Views of consecutive ranges of the outputs, with these sizes."""
        pairs = zip(self.values.split(sizes, -2), self.scales.split(sizes, -1), strict=True)
        return [Fp8Weight(*pair, self.group_size) for pair in pairs]

    def dequantize(self) -> Tensor:
        """The weight in float32."""
        scales, inputs = self.scales.mT, self.values.shape[-1]
        if self.group_size:
            scales = scales.repeat_interleave(self.group_size, -1)[..., :inputs]
        return self.values.float() * scales


@dataclass(frozen=True)
class Fp8Activations:
    """Activations with one scale for each row, which is a token."""

    values: Tensor  # [rows, width]
    scales: Tensor  # [rows, 1] in float32
    dtype: torch.dtype  # from before they were quantised; a matmul's result has it too
