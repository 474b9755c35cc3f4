"""Qwen3: Llama with a norm over each head of Q and K. In Qwen3-MoE, most or all MLPs are mixtures of experts."""

from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.projections import NormedQkvProjection, OutputProjection, QkvProjection
from vattn.workers.models.llama import Llama


class Qwen3(Llama):
    def build_projections(self, context: LayerContext, name: str) -> tuple[QkvProjection, OutputProjection]:
        bias = context.config.attention_bias
        return NormedQkvProjection(context, name, bias), OutputProjection(context, name, bias)

    def build_mlp(self, context: LayerContext, layer: int) -> GatedMlp | MixtureOfExperts:
        if context.config.moe and layer in context.config.moe.layers:
            return MixtureOfExperts(context, f"model.layers.{layer}.mlp")
        return super().build_mlp(context, layer)
