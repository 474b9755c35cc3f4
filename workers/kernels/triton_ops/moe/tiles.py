"""Which kernels run the experts, and with what tiles. `python -m benchmarks.experts --sweep` times other choices."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vattn.workers.kernels.hopper.expert_matmul import ExpertTile


class MatvecTile(NamedTuple):
    """A program of matvec.py holds these channels whole, in registers. The warps are for rows of up to 16 KiB."""

    block_n: int  # channels; in the first matmul, gate and up together
    num_warps: int


class Matvec(NamedTuple):
    max_tokens: int  # It reads an expert again for each token that chooses it.
    gate_up: MatvecTile
    down: MatvecTile


class GroupedTile(NamedTuple):
    """For Hopper. On other GPUs, grouped.py cuts the channels and the stages to what their shared memory holds."""

    block_n: int  # channels; in the first matmul, gate and up together
    block_k: int
    num_warps: int
    num_stages: int
    # The weights are the MMA's left operand. Hopper's wgmma needs 64 rows of that but only 16 of the other, and a
    # thread then has few channels, whose scales it must load.
    weights_first: bool


class Grouped(NamedTuple):
    block_m: int  # pairs
    gate_up: GroupedTile
    down: GroupedTile


class Sorted(NamedTuple):
    gate_up: ExpertTile
    down: ExpertTile


@dataclass(frozen=True)
class Skinny:
    """The kernel of hopper/skinny_experts.py, which takes one token and chooses its own tiles."""


Tiles = Matvec | Skinny | Grouped | Sorted

# A row applies up to this many pairs for the average expert. A first row of `Matvec` or `Skinny` has its own limit.
TILES_HOPPER: dict[float, Tiles] = {  # for plain experts in 16 bits
    0: Skinny(),
    32: Sorted(ExpertTile(64, 1), ExpertTile(64, 1)),
    math.inf: Sorted(ExpertTile(176, 2), ExpertTile(176, 2)),
}
TILES_16_BIT: dict[float, Tiles] = {
    0: Matvec(1, MatvecTile(4, 4), MatvecTile(4, 4)),
    8: Grouped(16, GroupedTile(64, 128, 4, 4, False), GroupedTile(64, 128, 4, 3, False)),
    16: Grouped(32, GroupedTile(128, 64, 4, 4, True), GroupedTile(128, 64, 4, 3, True)),
    40: Grouped(64, GroupedTile(128, 64, 4, 4, False), GroupedTile(128, 64, 4, 3, False)),
    math.inf: Grouped(128, GroupedTile(256, 64, 8, 4, False), GroupedTile(128, 64, 8, 3, False)),
}
TILES_FP8: dict[float, Tiles] = {
    0: Matvec(2, MatvecTile(16, 4), MatvecTile(4, 4)),
    16: Grouped(16, GroupedTile(64, 128, 4, 5, False), GroupedTile(64, 128, 4, 4, False)),
    # From here on the activations are in FP8 too.
    math.inf: Grouped(64, GroupedTile(128, 128, 4, 4, True), GroupedTile(128, 128, 4, 3, True)),
}
TILES_FLOAT32: dict[float, Tiles] = {
    math.inf: Grouped(16, GroupedTile(64, 64, 4, 4, False), GroupedTile(64, 64, 4, 4, False))
}
TILES = {1: TILES_FP8, 2: TILES_16_BIT, 4: TILES_FLOAT32}  # by the bytes of a weight
