"""The Llama architecture: Llama 2 and 3.x, Yi, SmolLM2, and with a sliding window Mistral."""

from dataclasses import dataclass

import torch

from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.blocks import Layers, Mlp, Projections
from vattn.workers.layers.experts import Experts
from vattn.workers.layers.linear import RmsNorm
from vattn.workers.layers.vocabulary import Vocabulary
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import ModelConfig


@dataclass
class Block:
    attention_norm: RmsNorm
    projections: Projections
    mlp_norm: RmsNorm
    mlp: Mlp | Experts

    def __post_init__(self) -> None:
        self.attention_norm = self.projections.reader.fed_by(self.attention_norm)
        if self.mlp.reader:
            self.mlp_norm = self.mlp.reader.fed_by(self.mlp_norm)


class Llama:
    """Its relatives override `load_projections` or `load_mlp`."""

    def __init__(self, config: ModelConfig, weights: Weights, shard: Shard) -> None:
        layers, self.shard = Layers(config, weights, shard), shard
        self.vocabulary = Vocabulary(config, weights, shard, "model.embed_tokens.weight", "lm_head.weight")
        self.blocks = [
            Block(
                layers.norm(f"model.layers.{layer}.input_layernorm"),
                self.load_projections(layers, f"model.layers.{layer}.self_attn"),
                layers.norm(f"model.layers.{layer}.post_attention_layernorm"),
                self.load_mlp(layers, layer),
            )
            for layer in range(config.layers)
        ]
        self.norm = layers.norm("model.norm")

    def load_projections(self, layers: Layers, name: str) -> Projections:
        return layers.projections(name, layers.config.attention_bias, layers.config.attention_bias)

    def load_mlp(self, layers: Layers, layer: int) -> Mlp | Experts:
        return layers.mlp(f"model.layers.{layer}.mlp")

    def forward(self, token_ids: torch.Tensor, attention: StepAttention) -> torch.Tensor:
        """[tokens] to [tokens, hidden_size], for those tokens that `attention` keeps."""
        x, parts = self.vocabulary.embed(token_ids), None
        for layer, block in enumerate(self.blocks):
            attended = attention(layer, block.projections.qkv(block.attention_norm(x, parts)))
            x = attention.kept(layer, x)
            parts = block.projections.out.onto(x, attended, self.shard)
            parts = block.mlp.onto(x, block.mlp_norm(x, parts), self.shard)
        return self.norm(x, parts)
