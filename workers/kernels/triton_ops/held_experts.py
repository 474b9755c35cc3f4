"""How a kernel tells this rank's experts from the others', under expert parallelism.

The routing names experts by their numbers in the whole layer, and the weights begin at FIRST_EXPERT. Nothing is
computed for a pair whose expert is on another rank, so its rows of the buffers between the kernels hold garbage.
Without expert parallelism HELD_EXPERTS is 0, and the compiler drops every line that depends on it.
"""

import triton
import triton.language as tl

from vattn.workers.kernels.expert_mlp import HeldExperts


def held_options(held: HeldExperts | None) -> dict[str, int]:
    """The launch keywords of a kernel that has these two constants."""
    return {"FIRST_EXPERT": held.first if held else 0, "HELD_EXPERTS": held.size if held else 0}


@triton.jit
def is_held(expert: tl.tensor, FIRST_EXPERT: tl.constexpr, HELD_EXPERTS: tl.constexpr) -> tl.tensor:
    return (expert >= FIRST_EXPERT) & (expert < FIRST_EXPERT + HELD_EXPERTS)
