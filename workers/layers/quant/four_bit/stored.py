"""A 4-bit matrix as a checkpoint stores it, in terms that all the formats share.

Its tensors are views of the mapped files. So describing a matrix costs little, and a rank unpacks only its own part.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Source, Stacked
from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.kernels.packed.layout import Encoding
from vattn.workers.spec.errors import ConfigError

SYMMETRIC_ZERO = 8  # the zero point of integers that have none stored


class Nibbles(NamedTuple):
    """A matrix of 4-bit codes in wider integers, each of which is filled from its lowest bits up."""

    words: Tensor  # its first dimension goes along the outputs
    packed_dim: int  # the dimension along which a word's codes lie
    places: tuple[int, ...] | None = None  # where in its word each code lies, if they are not in order

    def unpack(self, rows: range, columns: range, device: torch.device) -> Tensor:
        words, across, along = (self.words, rows, columns) if self.packed_dim else (self.words.T, columns, rows)
        per_word = 2 * words.element_size()
        part = words[_as_slice(across), along.start // per_word : -(-along.stop // per_word)]
        pairs = part.to(device).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        codes = torch.stack([pairs & 15, pairs >> 4], 2).view(len(across), -1, per_word)
        if self.places:
            codes = codes[:, :, list(self.places)]
        codes = codes.flatten(1).narrow(1, along.start % per_word, len(along))
        return codes if self.packed_dim else codes.T


class Unpacked(NamedTuple):
    """One rank's part of a matrix, as the arguments of `widen`."""

    encoding: Encoding
    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups], with all the matrix's groups
    zeros: Tensor | None  # likewise
    groups: Tensor  # [inputs]


@dataclass(frozen=True)
class StoredMatrix:
    encoding: Encoding
    codes: Nibbles  # [outputs, inputs]
    scales: Tensor  # [outputs, groups]; bytes unless the encoding is INT4
    groups: Tensor  # [inputs]: each input's group
    zeros: Nibbles | None = None  # [outputs, groups]
    factor: float = 1  # the whole matrix's scale

    def groups_of(self, source: Source) -> Tensor:
        return self.groups[_as_slice(source.part)] if source.dim else self.groups

    def unpack(self, source: Source, device: torch.device) -> Unpacked:
        outputs, inputs = map(range, source.shape)
        outputs, inputs = (outputs, source.part) if source.dim else (source.part, inputs)
        scales, zeros = self.scales[_as_slice(outputs)].to(device), None
        if not _are_numbers(self.encoding, scales):
            raise ConfigError(f"The scales of {source.name} are not all valid, finite numbers.")
        if self.zeros:
            zeros = self.zeros.unpack(outputs, range(scales.shape[1]), device)
        elif self.encoding is Encoding.INT4:
            zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
        codes = self.codes.unpack(outputs, inputs, device)
        return Unpacked(self.encoding, codes, scales, zeros, self.groups_of(source).to(device))


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _are_numbers(encoding: Encoding, scales: Tensor) -> bool:
    if encoding is Encoding.INT4:
        return bool(scales.isfinite().all())
    return bool(scales.max() < (0xFF if encoding is Encoding.MXFP4 else 0x7F))  # NaN, and above it e4m3's negatives


@dataclass(frozen=True)
class Module:
    """The stored tensors of one linear layer, by the last part of their names."""

    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    group_size: int  # as config.json has it; 0 for all of a channel's inputs
    stacked: Stacked | None = None  # if the layer is one of the experts in a tensor

    def has(self, tensor: str, dtype: str | None = None) -> bool:
        name = f"{self.name}.{tensor}"
        return name in self.checkpoint and dtype in (None, self.checkpoint.dtype(name))

    def tensor(self, tensor: str, dtypes: tuple[str, ...], *shape: int | None) -> Tensor:
        return self.checkpoint.read_checked(f"{self.name}.{tensor}", dtypes, shape)

    def scalar(self, tensor: str) -> float:
        """A scale of the whole matrix."""
        scale = self.checkpoint.read_scales(name := f"{self.name}.{tensor}")
        if scale.numel() != 1 or not 0 < scale.item() < torch.inf:
            raise ConfigError(f"{name} must be one positive, finite number.")
        return scale.item()

    def groups(self, count: int, index: str | None = None) -> Tensor:
        """Each input's group, of `count`. With activation order, the tensor `index` has them."""
        if index and self.has(index):
            groups = self.tensor(index, ("I32", "I64"), self.inputs).long()
            if groups.min() < 0 or groups.max() >= count:
                raise ConfigError(f"{self.name}.{index} names groups that are not among its {count}.")
            return groups
        if self.group_size and count == -(-self.inputs // self.group_size):
            return torch.arange(self.inputs) // self.group_size
        if not count or self.inputs % count:  # otherwise this layer has a group size of its own
            raise ConfigError(f"{self.name} has {count} groups of scales, which do not suit its {self.inputs} inputs.")
        return torch.arange(self.inputs) // (self.inputs // count)


Format = Callable[[Module], StoredMatrix | None]  # None if the checkpoint has not packed this layer


def words(codes: int) -> int:
    """How many 32-bit words hold this many codes."""
    return -(-codes // 8)
