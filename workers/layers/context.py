"""What every layer's constructor is given."""

from dataclasses import dataclass

from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.quant.unquantized import QuantMethod
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import ModelConfig


@dataclass(frozen=True)
class LayerContext:
    config: ModelConfig
    shard: Shard
    weights: Weights
    quant: QuantMethod  # the model's quantisation method, which declares a layer's parameters in `weights`
    expert_parallel: bool = False  # Each rank holds whole experts.
