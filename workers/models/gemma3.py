"""Gemma 3's text model. Norms come both before and after attention and the MLP, and scale by one plus their weight."""

import torch
from torch import Tensor

from vattn.workers.attention.latent import Qkv
from vattn.workers.attention.step import StepAttention
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Residual
from vattn.workers.layers.image_features import ImageFeatures
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.model_output import final_norm
from vattn.workers.layers.norm import OutputNorm, RmsNorm
from vattn.workers.layers.projections import NormedQkvProjection, OutputProjection, QkvProjection
from vattn.workers.layers.vocabulary import Vocabulary


class Block:
    def __init__(self, context: LayerContext, name: str, qk_norm: bool) -> None:
        bias, attention = context.config.attention_bias, f"{name}.self_attn"
        self.pre_attention_norm = RmsNorm(context, f"{name}.input_layernorm", offset=1)
        self.qkv_proj = (
            NormedQkvProjection(context, attention, bias, offset=1)
            if qk_norm
            else QkvProjection(context, attention, bias)
        )
        self.o_proj = OutputProjection(context, attention, bias)
        self.post_attention_norm = OutputNorm(context, f"{name}.post_attention_layernorm", offset=1)
        self.pre_mlp_norm = RmsNorm(context, f"{name}.pre_feedforward_layernorm", offset=1)
        self.mlp = GatedMlp(context, f"{name}.mlp", activation="gelu")
        self.post_mlp_norm = OutputNorm(context, f"{name}.post_feedforward_layernorm", offset=1)


def rounded_sqrt(size: int, dtype: torch.dtype) -> float:
    """An embedding's scale. The models were trained with it rounded to their dtype."""
    return torch.tensor(size**0.5, dtype=dtype).item()


def embedding_scale(context: LayerContext) -> float:
    return rounded_sqrt(context.config.hidden_size, context.weights.dtype) if context.is_first_stage else 1


class Gemma3:
    qk_norm = True

    def __init__(self, context: LayerContext) -> None:
        self.vocabulary = Vocabulary(context, "model.embed_tokens.weight", "lm_head.weight")
        self.blocks = [Block(context, f"model.layers.{layer}", self.qk_norm) for layer in context.layers]
        self.first_layer = context.layers.start
        self.norm = final_norm(context, "model.norm", offset=1)
        self.embedding_scale = embedding_scale(context)

    def attend(self, attention: StepAttention, layer: int, qkv: Qkv) -> Tensor:
        return attention(layer, qkv)

    def forward(self, token_ids: Tensor, attention: StepAttention, images: ImageFeatures | None = None) -> Tensor:
        x = Residual(self.vocabulary.embed(token_ids) * self.embedding_scale)
        if images:
            images.replace_embeddings(x.tensor)
        for layer, block in enumerate(self.blocks, self.first_layer):
            attended = self.attend(attention, layer, block.qkv_proj(block.pre_attention_norm(x)))
            x.tensor = attention.output_rows(layer, x.tensor)
            x += block.post_attention_norm(block.o_proj(attended))
            x += block.post_mlp_norm(block.mlp(block.pre_mlp_norm(x)))
        return self.norm(x).compute()
