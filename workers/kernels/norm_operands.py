"""Norms that are passed to a kernel in place of their results, so that the kernel applies them itself."""

from typing import NamedTuple

from torch import Tensor


class SumOfNorms(NamedTuple):
    """The norm of one layer's output plus the norm of another's, for `add_norm`."""

    first: Tensor  # partial sums, [any number, rows, width]
    first_weight: Tensor
    second: Tensor  # likewise
    second_weight: Tensor


class NormedQkv(NamedTuple):
    """Q, K and V whose first heads still need an RMS norm each, for `rope_and_cache`."""

    qkv: Tensor
    scales: Tensor  # [heads that have a norm, head_dim]
    eps: float
