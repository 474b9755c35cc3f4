"""What every layer's constructor is given."""

from collections.abc import Callable
from dataclasses import dataclass

from vattn.workers.checkpoint.parameter import Parameter
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.quant.matmul import Matmul
from vattn.workers.layers.quant.unquantized import QuantMethod
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import ModelConfig

Adapt = Callable[[Matmul, Parameter, Weights], Matmul]  # wraps a linear layer, so that it applies LoRA adapters


@dataclass(frozen=True)
class LayerContext:
    config: ModelConfig
    shard: Shard
    weights: Weights
    quant: QuantMethod  # the model's quantisation method, which declares a layer's parameters in `weights`
    expert_parallel: bool = False  # Each rank holds whole experts.
    adapt: Adapt | None = None

    @property
    def layers(self) -> range:
        """The layers to build: all, or those of this pipeline stage."""
        return self.shard.layers or range(self.config.layers)

    @property
    def is_first_stage(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last_stage(self) -> bool:
        return self.layers.stop == self.config.layers

    def leave_to_other_stages(self, *prefixes: str) -> None:
        """The stored tensors whose names begin so are not reported as unused."""
        if self.weights.checkpoint:
            self.weights.checkpoint.excuse(*prefixes)

    def declare_linear(self, weight: Parameter, bias: Parameter | None = None, may_quantize: bool = True) -> Matmul:
        """A linear layer that computes every token of a step."""
        matmul = (self.quant.declare_matmul if may_quantize else self.quant.declare_unquantized_matmul)(weight, bias)
        return self.adapt(matmul, weight, self.weights) if self.adapt else matmul
