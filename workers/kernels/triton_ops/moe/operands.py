"""The experts' weights, as the kernels take them."""

from typing import NamedTuple

from torch import Tensor

from vattn.workers.kernels.fp8 import Fp8Weight


class Unpacked(NamedTuple):
    values: Tensor  # [experts, channels, inputs]
    scales: Tensor | None = None  # with group_size, as in `Fp8Weight`
    group_size: int = 0


def unpacked(weight: Tensor | Fp8Weight) -> Unpacked:
    return Unpacked(weight) if isinstance(weight, Tensor) else Unpacked(weight.values, weight.scales, weight.group_size)
