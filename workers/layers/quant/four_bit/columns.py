"""Arranges a matrix's inputs as columns, so that each run of `group_size` columns has one scale.

Most matrices are like that already. With activation order, the inputs are sorted by group. And where the ranks split
the inputs, each has an uneven share of each group, which is then padded to whole runs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vattn.kvmem.geometry import round_up
from vattn.workers.kernels.packed.layout import BLOCK, Encoding


class Columns(NamedTuple):
    group_size: int
    order: Tensor | None = None  # [matrices, columns], as in `PackedWeight`


def arrange(groups: Tensor, encoding: Encoding) -> Columns | None:
    """`groups` is [matrices, sources of each, inputs]. None if one matrix's sources need different orders."""
    inputs = groups.shape[2]
    for size in encoding.group_sizes:
        if torch.equal(groups, groups[..., torch.arange(inputs) // size * size]):
            return Columns(size)
    if (groups != groups[:, :1]).any():
        return None
    groups, sorted_inputs = groups[:, 0].sort(stable=True)
    members = groups.new_zeros(len(groups), int(groups.max()) + 1).scatter_add_(1, groups, torch.ones_like(groups))
    counts = {size: round_up(int((members + -members % size).sum(1).max()), BLOCK) for size in encoding.group_sizes}
    size = min(counts, key=lambda size: counts[size] * (4 + encoding.bits_for_group / size))  # the least memory
    padding = -members % size
    places = torch.arange(inputs) + (padding.cumsum(1) - padding).gather(1, groups)
    return Columns(size, torch.full((len(groups), counts[size]), -1).scatter_(1, places, sorted_inputs))
