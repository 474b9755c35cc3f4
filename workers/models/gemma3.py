"""Gemma 3's text model. Norms come both before and after attention and the MLP, and scale by one plus their weight."""

import torch

from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.layers.blocks import Layers
from vattn.workers.layers.vocabulary import Vocabulary
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import ModelConfig

BESIDE_VISION = {"language_model.model": "language_model.lm_head", "model.language_model": "lm_head"}  # body, head


class Block:
    def __init__(self, layers: Layers, name: str) -> None:
        self.before_attention = layers.norm(f"{name}.input_layernorm", offset=1)
        self.projections = layers.normed_projections(f"{name}.self_attn", offset=1)
        self.after_attention = layers.norm(f"{name}.post_attention_layernorm", offset=1)
        self.before_mlp = layers.norm(f"{name}.pre_feedforward_layernorm", offset=1)
        self.mlp = layers.mlp(f"{name}.mlp")
        self.after_mlp = layers.norm(f"{name}.post_feedforward_layernorm", offset=1)
        self.before_attention = self.projections.reader.fed_by(self.before_attention)
        self.before_mlp = self.mlp.reader.fed_by(self.before_mlp)


class Gemma3:
    def __init__(self, config: ModelConfig, weights: Weights, shard: Shard) -> None:
        layers, self.shard = Layers(config, weights, shard), shard
        body = next((name for name in BESIDE_VISION if weights.has(f"{name}.norm.weight")), "model")
        head = BESIDE_VISION.get(body, "lm_head")
        self.vocabulary = Vocabulary(config, weights, shard, f"{body}.embed_tokens.weight", f"{head}.weight")
        self.blocks = [Block(layers, f"{body}.layers.{layer}") for layer in range(config.layers)]
        self.norm = layers.norm(f"{body}.norm", offset=1)
        # The model was trained with this rounded to its dtype.
        self.embedding_scale = torch.tensor(config.hidden_size**0.5, dtype=self.vocabulary.embedding.dtype).item()

    def forward(self, token_ids: torch.Tensor, attention: StepAttention) -> torch.Tensor:
        x, gelu_mul = self.vocabulary.embed(token_ids) * self.embedding_scale, kernels_for(token_ids.device).gelu_mul
        for layer, block in enumerate(self.blocks):
            attended = attention(layer, block.projections.qkv(block.before_attention(x)))
            x = attention.kept(layer, x)
            x += block.after_attention(self.shard.all_reduce(block.projections.out(attended)))
            inner = gelu_mul(block.mlp.gate_up(block.before_mlp(x)))
            x += block.after_mlp(self.shard.all_reduce(block.mlp.down(inner)))
        return self.norm(x)
