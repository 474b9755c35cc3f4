"""A worker's place in its tensor-parallel group."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Shard:
    """Collectives use the process's default group, which is its stage's ranks. They do nothing in a group of one."""

    rank: int = 0
    size: int = 1
    ranks_on_device: int = 1  # of this engine; they divide the device's memory
    reduces: bool = True  # False for a layer whose partial sums are added to another's, so that one all-reduce does
    # This is tried before NCCL. It sums a tensor in place, or returns False for one that it does not take.
    small_all_reduce: Callable[[torch.Tensor], bool] | None = None
    layers: range | None = None  # those of its pipeline stage; None for all
    stage: int = 0

    @property
    def rank_in_engine(self) -> int:
        """Counted over all pipeline stages."""
        return self.stage * self.size + self.rank

    def part(self, total: int) -> range:
        """This rank's share of `total` things. Where there are more ranks than things, several hold each."""
        start = self.rank * total // self.size
        return range(start, max((self.rank + 1) * total // self.size, start + 1))

    def own_part(self, total: int) -> range:
        """As `part`, but each thing has one rank. The first ranks take what is left over, and the last may get none."""
        each, left_over = divmod(total, self.size)
        start = self.rank * each + min(self.rank, left_over)
        return range(start, start + each + (self.rank < left_over))

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        if self.size > 1 and self.reduces and not (self.small_all_reduce and self.small_all_reduce(x)):
            dist.all_reduce(x)
        return x

    def join_columns(self, x: torch.Tensor) -> torch.Tensor:
        """[rows, n] on each rank to [rows, size * n] on all."""
        if self.size == 1:
            return x
        parts = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(parts), x)
        return parts.transpose(0, 1).flatten(1)
