"""The layout of 4-bit weights in memory.

A weight is a 4-bit *code*, which stands for a small number, times its group's scale and its output channel's scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor

# A channel's columns are packed in blocks of this many, four to an int16. Word j of a block has its columns j, j + 32,
# j + 64 and j + 96, from the lowest bits up. So a tile of words loads like any 16-bit operand of the tensor cores, and
# a shift and a mask give each quarter of the block, with no exchange between threads.
BLOCK = 128
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)  # the 4-bit floats, by their codes

Empty = Callable[[Sequence[int], torch.dtype], Tensor]  # allocates a tensor of a shape and a dtype


class Encoding(StrEnum):
    INT4 = "int4"  # the code less its group's zero point; the scales are ordinary floats
    MXFP4 = "mxfp4"  # E2M1; a scale is a byte that holds a power of two's exponent, plus 127
    NVFP4 = "nvfp4"  # E2M1; a scale is a byte that holds an FP8 (e4m3) number

    @property
    def group_sizes(self) -> tuple[int, ...]:
        """How many columns may share a scale, from the most to the fewest."""
        return (128, 64, 32, 16) if self is Encoding.INT4 else (32, 16)

    @property
    def bits_for_group(self) -> int:
        return 32 if self is Encoding.INT4 else 8


def widen(encoding: Encoding, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> Tensor:
    """Codes [outputs, columns] to float32, with `scales` and `zeros` [outputs, groups] and each column's group."""
    if zeros is not None:
        return (codes.float() - zeros[:, groups]) * scales.float()[:, groups]
    factors = torch.exp2(scales.float() - 127) if encoding is Encoding.MXFP4 else scales.view(torch.float8_e4m3fn)
    return torch.tensor(E2M1, device=codes.device)[codes.int()] * factors.float()[:, groups]


@dataclass(frozen=True)
class PackedWeight:
    """A weight matrix, or one for each expert. Its columns are its inputs, padded to whole blocks."""

    encoding: Encoding
    inputs: int
    group_size: int
    values: Tensor  # [..., blocks, outputs, BLOCK // 4] in int16, so that a tile of channels is contiguous
    # [..., entries, outputs, 2 or 4]. An entry has 32 bits, the least that a GPU copies asynchronously. For INT4 it is
    # a group's scale and zero point, in the activations' dtype. For the floats it is the bytes of four groups.
    scales: Tensor
    channel_scales: Tensor  # [..., outputs] in float32
    # [..., columns] in int32: the input that each column multiplies, or -1 for none. None if they are in order.
    order: Tensor | None = None

    @classmethod
    def allocate(
        cls,
        empty: Empty,
        encoding: Encoding,
        shape: Sequence[int],
        group_size: int,
        dtype: torch.dtype,
        ordered_columns: int | None = None,
    ) -> "PackedWeight":
        """`shape` is [..., outputs, inputs], and `dtype` the activations'. With `ordered_columns` it has an order."""
        *experts, outputs, inputs = shape
        blocks = -(-(ordered_columns or inputs) // BLOCK)
        groups = blocks * BLOCK // group_size
        entries, parts, kind = (groups, 2, dtype) if encoding is Encoding.INT4 else (groups // 4, 4, torch.uint8)
        return cls(
            encoding,
            inputs,
            group_size,
            values=empty((*experts, blocks, outputs, BLOCK // 4), torch.int16),
            scales=empty((*experts, entries, outputs, parts), kind),
            channel_scales=empty((*experts, outputs), torch.float32),
            order=empty((*experts, blocks * BLOCK), torch.int32) if ordered_columns else None,
        )

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def columns(self) -> int:
        return self.values.shape[-3] * BLOCK

    def __getitem__(self, expert: int) -> "PackedWeight":
        values, scales, channel_scales = self.values[expert], self.scales[expert], self.channel_scales[expert]
        order = None if self.order is None else self.order[expert]
        return replace(self, values=values, scales=scales, channel_scales=channel_scales, order=order)

    def store(self, channels: slice, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        """Fill some channels of one matrix. The arguments are as those of `widen`."""
        first, second, third, fourth = codes.unflatten(1, (-1, 4, BLOCK // 4)).unbind(2)
        words = torch.stack([first | second << 4, third | fourth << 4], 3).view(torch.int16)[..., 0]
        entries = scales.unflatten(1, (-1, 4)) if zeros is None else torch.stack([scales, zeros.to(scales.dtype)], 2)
        self.values[:, channels], self.scales[:, channels] = words.transpose(0, 1), entries.transpose(0, 1)

    def dequantize(self) -> Tensor:
        """One matrix, [outputs, inputs], in float32."""
        codes = torch.cat([self.values >> shift & 15 for shift in (0, 4, 8, 12)], 2).transpose(0, 1).flatten(1)
        groups, entries = (
            torch.arange(self.columns, device=codes.device) // self.group_size,
            self.scales.transpose(0, 1),
        )
        scales, zeros = entries.unbind(2) if self.encoding is Encoding.INT4 else (entries.flatten(1), None)
        wide = widen(self.encoding, codes, scales, zeros, groups) * self.channel_scales[:, None]
        if self.order is not None:  # the columns of no input go to one more, which is cut off
            wide = F.pad(torch.zeros_like(wide), (0, 1)).index_add_(1, self.order % (self.columns + 1), wide)
        return wide[:, : self.inputs]
