"""Qwen3.5, Qwen3.6 and Qwen3-Next, dense or with experts. Most layers have Gated DeltaNet in place of attention.

The others have attention with a gate on its output. Norms scale by one plus their weight. The multimodal models give
RoPE three positions for a token, but for text all three are equal, which is plain RoPE.
"""

from torch import Tensor

from vattn.workers.attention.step import StepAttention
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred, Residual
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.layers.gated_delta import GatedDeltaNet
from vattn.workers.layers.image_features import ImageFeatures
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.model_output import final_norm
from vattn.workers.layers.norm import RmsNorm
from vattn.workers.layers.projections import GatedQkvProjection, OutputProjection
from vattn.workers.layers.vocabulary import Vocabulary


class FullAttention:
    def __init__(self, context: LayerContext, name: str) -> None:
        self.qkv_proj = GatedQkvProjection(context, name, context.config.attention_bias, offset=1)
        self.o_proj = OutputProjection(context, name, context.config.attention_bias)

    def __call__(self, x: Activations, attention: StepAttention, layer: int) -> Deferred:
        qkv, gate = self.qkv_proj.qkv_and_gate(x)
        return self.o_proj.gated(attention(layer, qkv), attention.output_rows(layer, gate))


class LinearAttention(GatedDeltaNet):
    def __call__(self, x: Activations, attention: StepAttention, layer: int) -> Deferred:
        qkv, z, b, a = self.in_proj(x)
        return self.out_proj(attention.gated_delta(layer, qkv, z, b, a, self.weights))


class Block:
    def __init__(self, context: LayerContext, layer: int, interleaved: bool) -> None:
        name, delta, moe = f"model.layers.{layer}", context.config.delta, context.config.moe
        self.attention_norm = RmsNorm(context, f"{name}.input_layernorm", offset=1, may_round=True)
        self.attention = (
            LinearAttention(context, f"{name}.linear_attn", interleaved)
            if delta and layer in delta.layers
            else FullAttention(context, f"{name}.self_attn")
        )
        self.mlp_norm = RmsNorm(context, f"{name}.post_attention_layernorm", offset=1, may_round=True)
        self.mlp = (
            MixtureOfExperts(context, f"{name}.mlp")
            if moe and layer in moe.layers
            else GatedMlp(context, f"{name}.mlp")
        )


class Qwen3_5:
    interleaved = False  # see `GatedDeltaNet`

    def __init__(self, context: LayerContext) -> None:
        self.vocabulary = Vocabulary(context, "model.embed_tokens.weight", "lm_head.weight")
        self.blocks = [Block(context, layer, self.interleaved) for layer in context.layers]
        self.first_layer = context.layers.start
        self.norm = final_norm(context, "model.norm", offset=1)

    def forward(self, token_ids: Tensor, attention: StepAttention, images: ImageFeatures | None = None) -> Tensor:
        x = Residual(self.vocabulary.embed(token_ids))
        if images:
            images.replace_embeddings(x.tensor)
        for layer, block in enumerate(self.blocks, self.first_layer):
            attended = block.attention(block.attention_norm(x), attention, layer)
            x.tensor = attention.output_rows(layer, x.tensor)
            x += attended
            x += block.mlp(block.mlp_norm(x))
        return self.norm(x).compute()


class Qwen3Next(Qwen3_5):
    interleaved = True
