"""The gated MLP: down(activation(gate(x)) * up(x)). The ranks split its intermediate dimension."""

from typing import Literal

from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred
from vattn.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, Split


class GatedMlp:
    def __init__(
        self, context: LayerContext, name: str, activation: Literal["silu", "gelu"] = "silu", size: int | None = None
    ) -> None:
        """`size` is the intermediate size, if it is not the model's."""
        config = context.config
        size = size or config.intermediate_size
        intermediate = Split(size, context.shard.part(size))
        gate_and_up = self._gate_and_up(name, intermediate)
        self._gate_up = ColumnParallelLinear(context, config.hidden_size, gate_and_up, config.mlp_bias)
        self._down = RowParallelLinear(context, f"{name}.down_proj", intermediate, config.hidden_size, config.mlp_bias)
        self._gated = self._gate_up.silu_gated if activation == "silu" else self._gate_up.gelu_gated

    def _gate_and_up(self, name: str, intermediate: Split) -> list[tuple[str, Split]]:
        return [(f"{name}.gate_proj", intermediate), (f"{name}.up_proj", intermediate)]

    def __call__(self, x: Activations) -> Deferred:
        return self._down(self._gated(x))
