"""How a layer's experts differ from plain ones, which are all on this rank and are down(silu(gate(x)) * up(x))."""

from typing import Literal, NamedTuple

from torch import Tensor

CLAMPED_SLOPE = 1.702  # x * sigmoid(1.702 * x) is close to GELU


class HeldExperts(NamedTuple):
    """Under expert parallelism, the consecutive experts that this rank's weights and biases are for."""

    first: int
    size: int  # at least 1
    total: int  # on all ranks


class ExpertMlp(NamedTuple):
    """The activation "clamped" is gpt-oss's, whose gate and up channels alternate. `activate` defines them all."""

    activation: Literal["silu", "gelu", "clamped"] = "silu"
    limit: float = 0  # of "clamped"
    gate_up_bias: Tensor | None = None  # [experts, 2 * inner]
    down_bias: Tensor | None = None  # [experts, width]
    held: HeldExperts | None = None  # None if the weights have every expert

    def total_experts(self, in_weights: int) -> int:
        """How many experts a step's pairs are spread over. The average expert's load decides which kernels run."""
        return self.held.total if self.held else in_weights

    def biases_of(self, expert: int) -> tuple[Tensor | None, Tensor | None]:
        first, second = (None if bias is None else bias[expert] for bias in (self.gate_up_bias, self.down_bias))
        return first, second


PLAIN_MLP = ExpertMlp()
