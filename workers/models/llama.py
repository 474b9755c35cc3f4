"""The Llama architecture: Llama 2 and 3.x, Yi, SmolLM2."""

import torch

from vattn.workers.attention.step import StepAttention
from vattn.workers.models.config import ModelConfig
from vattn.workers.models.linear import RmsNorm, split_inputs, split_outputs
from vattn.workers.models.vocabulary import Vocabulary
from vattn.workers.models.weights import Weights
from vattn.workers.shard import Shard


class Block:
    def __init__(self, config: ModelConfig, weights: Weights, shard: Shard, name: str) -> None:
        width, inner = config.hidden_size, config.intermediate_size

        def heads(count: int) -> tuple[int, range]:
            part = shard.part(count)
            return count * config.head_dim, range(part.start * config.head_dim, part.stop * config.head_dim)

        q, kv, mlp = heads(config.heads), heads(config.kv_heads), (inner, shard.part(inner))
        qkv = {f"{name}.self_attn.q_proj": q, f"{name}.self_attn.k_proj": kv, f"{name}.self_attn.v_proj": kv}
        gate_up = {f"{name}.mlp.gate_proj": mlp, f"{name}.mlp.up_proj": mlp}
        self.attention_norm = RmsNorm(weights.get(f"{name}.input_layernorm.weight", (width,)), config.norm_eps)
        self.qkv = split_outputs(weights, width, qkv, config.attention_bias)
        self.out = split_inputs(weights, f"{name}.self_attn.o_proj", (width, q[0]), q[1], config.attention_bias, shard)
        self.mlp_norm = RmsNorm(weights.get(f"{name}.post_attention_layernorm.weight", (width,)), config.norm_eps)
        self.gate_up = split_outputs(weights, width, gate_up, config.mlp_bias)
        self.down = split_inputs(weights, f"{name}.mlp.down_proj", (width, inner), mlp[1], config.mlp_bias, shard)


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, shard: Shard) -> None:
        self.shard = shard
        self.vocabulary = Vocabulary(config, weights, shard, "model.embed_tokens.weight", "lm_head.weight")
        self.blocks = [Block(config, weights, shard, f"model.layers.{layer}") for layer in range(config.layers)]
        self.norm = RmsNorm(weights.get("model.norm.weight", (config.hidden_size,)), config.norm_eps)

    def forward(self, token_ids: torch.Tensor, attention: StepAttention) -> torch.Tensor:
        """[tokens] to [tokens, hidden_size], for those tokens that `attention` keeps."""
        x = self.vocabulary.embed(token_ids)
        for layer, block in enumerate(self.blocks):
            attended = attention(layer, block.qkv(block.attention_norm(x)))
            x = attention.kept(layer, x)
            block.out.onto(x, attended, self.shard)
            block.down.onto(x, block.gate_up.gated(block.mlp_norm(x)), self.shard)
        return self.norm(x)
