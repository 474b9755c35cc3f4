"""The Llama architecture: Llama 2 and 3.x, Yi, SmolLM2, and Mistral, which adds a sliding window."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from vattn.workers.attention.latent import Qkv
from vattn.workers.attention.step import StepAttention
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred, Residual
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.layers.image_features import ImageFeatures
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.model_output import final_norm
from vattn.workers.layers.norm import RmsNorm
from vattn.workers.layers.projections import OutputProjection, QkvProjection
from vattn.workers.layers.vocabulary import Vocabulary

Projections = tuple[Callable[[Activations], Qkv], Callable[[Tensor], Deferred]]  # before attention, and after it


@dataclass
class Block:
    attention_norm: RmsNorm
    qkv_proj: Callable[[Activations], Qkv]
    o_proj: Callable[[Tensor], Deferred]
    mlp_norm: RmsNorm
    mlp: GatedMlp | MixtureOfExperts


class Llama:
    """A related family overrides `build_projections`, `build_mlp` or `attend_with`."""

    def __init__(self, context: LayerContext) -> None:
        self.vocabulary = Vocabulary(context, "model.embed_tokens.weight", "lm_head.weight")
        self.blocks = [
            Block(
                RmsNorm(context, f"model.layers.{layer}.input_layernorm"),
                *self.build_projections(context, f"model.layers.{layer}.self_attn"),
                RmsNorm(context, f"model.layers.{layer}.post_attention_layernorm"),
                self.build_mlp(context, layer),
            )
            for layer in context.layers
        ]
        self.first_layer = context.layers.start
        self.norm = final_norm(context, "model.norm")

    def build_projections(self, context: LayerContext, name: str) -> Projections:
        bias = context.config.attention_bias
        return QkvProjection(context, name, bias), OutputProjection(context, name, bias)

    def build_mlp(self, context: LayerContext, layer: int) -> GatedMlp | MixtureOfExperts:
        return GatedMlp(context, f"model.layers.{layer}.mlp")

    def attend_with(self, attention: StepAttention) -> Callable[[int, Qkv], Tensor]:
        """What a layer calls for attention in this step, with its number and its Q, K and V."""
        return attention

    def forward(self, token_ids: Tensor, attention: StepAttention, images: ImageFeatures | None = None) -> Tensor:
        """[tokens] to [tokens, hidden_size]. The last layer drops the tokens whose logits are not wanted."""
        x, attend = Residual(self.vocabulary.embed(token_ids)), self.attend_with(attention)
        if images:
            images.replace_embeddings(x.tensor)
        for layer, block in enumerate(self.blocks, self.first_layer):
            attended = attend(layer, block.qkv_proj(block.attention_norm(x)))
            x.tensor = attention.output_rows(layer, x.tensor)
            x += block.o_proj(attended)
            x += block.mlp(block.mlp_norm(x))
            if images:
                images.add_after_layer(layer, x.tensor)
        return self.norm(x).compute()
