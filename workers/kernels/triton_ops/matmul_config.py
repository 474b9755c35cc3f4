"""The launch configuration of a Triton matmul."""

from typing import NamedTuple


class MatmulConfig(NamedTuple):
    """A program's tile. It must need under 100 KB of shared memory, which every supported GPU can give a block."""

    block_m: int  # rows of x
    block_n: int  # rows of the weight; in a gated matmul, gate and up together
    block_k: int
    num_warps: int
    num_stages: int
