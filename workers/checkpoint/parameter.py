"""How a layer declares a weight: which tensors of the checkpoint it is made of, and how the ranks split them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Stacked(NamedTuple):
    """One expert's place in a tensor that holds a matrix for each."""

    expert: int
    experts: int
    transposed: bool = False  # each matrix is stored as [inputs, outputs]


@dataclass(frozen=True)
class Source:
    """A tensor of the checkpoint, and the part of it that this rank holds."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor; a matrix is [outputs, inputs]
    part: range  # the indices along `dim` that this rank holds
    dim: int = 0
    # The rank holds (stored + offset) * factor, repeated `copies` times along the first dimension.
    offset: float = 0
    factor: float = 1
    copies: int = 1
    dummy_value: float | None = None  # stands for (stored + offset) when there is no checkpoint; None is random
    dummy_scale: float = 1  # multiplies the random values
    stacked: Stacked | None = None  # if set, the stored tensor has the experts as one more dimension before `shape`

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's part."""
        return (*self.shape[: self.dim], len(self.part), *self.shape[self.dim + 1 :])

    @property
    def rows(self) -> int:
        """How many rows of its parameter it fills."""
        return self.copies * self.local_shape[0]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if not self.stacked:
            return self.shape
        return self.stacked.experts, *self.shape[:: -1 if self.stacked.transposed else 1]

    def part_of(self, stored: Any) -> torch.Tensor:
        """This rank's part of the stored tensor, which is a tensor or a slice object of safetensors."""
        transposed = bool(self.stacked and self.stacked.transposed)
        index = (slice(None),) * (self.dim ^ transposed) + (slice(self.part.start, self.part.stop),)
        part: torch.Tensor = stored[(self.stacked.expert, *index) if self.stacked else index]
        return part.T if transposed else part


@dataclass(frozen=True)
class Parameter:
    """A weight as one rank holds it: its sources, concatenated along their first dimension.

    For example, the Q, K and V projections are three sources of one parameter, so that one matmul computes them all.
    """

    sources: Sequence[Source]
    dtype: torch.dtype | None = None  # None is the model's
    experts: int = 0  # if set, the sources go expert by expert, and the parameter gets a first dimension of this size
    padding: int = 0  # rows after the last source
    padding_value: float = 0

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = sum(source.rows for source in self.sources) + self.padding, self.sources[0].local_shape[1:]
        return (self.experts, rows // self.experts, *columns) if self.experts else (rows, *columns)


def whole(name: str, *shape: int) -> Source:
    """A tensor that every rank holds all of."""
    return Source(name, shape, range(shape[0]))
