"""How an expert's MLP differs from down(silu(gate(x)) * up(x))."""

from typing import Literal, NamedTuple

from torch import Tensor

CLAMPED_SLOPE = 1.702  # x * sigmoid(1.702 * x) is close to GELU


class ExpertMlp(NamedTuple):
    """The activation "clamped" is gpt-oss's, whose gate and up channels alternate. `activate` defines them all."""

    activation: Literal["silu", "gelu", "clamped"] = "silu"
    limit: float = 0  # of "clamped"
    gate_up_bias: Tensor | None = None  # [experts, 2 * inner]
    down_bias: Tensor | None = None  # [experts, width]

    def biases_of(self, expert: int) -> tuple[Tensor | None, Tensor | None]:
        first, second = (None if bias is None else bias[expert] for bias in (self.gate_up_bias, self.down_bias))
        return first, second


PLAIN_MLP = ExpertMlp()
