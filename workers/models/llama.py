"""The Llama architecture: Llama 2 and 3.x, Yi, SmolLM2."""

import torch

from vattn.workers.attention.step import StepAttention
from vattn.workers.kernels import Kernels
from vattn.workers.models.config import ModelConfig
from vattn.workers.models.layers import Vocabulary, split_inputs, split_outputs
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
        self.attention_norm = weights.get(f"{name}.input_layernorm.weight", (width,))
        self.qkv = split_outputs(weights, width, qkv, config.attention_bias)
        self.out = split_inputs(weights, f"{name}.self_attn.o_proj", (width, q[0]), q[1], config.attention_bias, shard)
        self.mlp_norm = weights.get(f"{name}.post_attention_layernorm.weight", (width,))
        self.gate_up = split_outputs(weights, width, gate_up, config.mlp_bias)
        self.down = split_inputs(weights, f"{name}.mlp.down_proj", (width, inner), mlp[1], config.mlp_bias, shard)


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, shard: Shard, kernels: Kernels) -> None:
        self.kernels, self.eps = kernels, config.norm_eps
        self.vocabulary = Vocabulary(config, weights, shard, "model.embed_tokens.weight", "lm_head.weight")
        self.blocks = [Block(config, weights, shard, f"model.layers.{layer}") for layer in range(config.layers)]
        self.norm = weights.get("model.norm.weight", (config.hidden_size,))

    def forward(self, token_ids: torch.Tensor, attention: StepAttention) -> torch.Tensor:
        """[tokens] to [tokens, hidden_size]."""
        kernels = self.kernels
        x = self.vocabulary.embed(token_ids)
        residual = torch.zeros_like(x)
        for layer, block in enumerate(self.blocks):
            x = kernels.add_rms_norm(x, residual, block.attention_norm, self.eps)
            x = block.out(attention(layer, block.qkv(x)))
            x = kernels.add_rms_norm(x, residual, block.mlp_norm, self.eps)
            x = block.down(kernels.silu_mul(block.gate_up(x)))
        return kernels.add_rms_norm(x, residual, self.norm, self.eps)
