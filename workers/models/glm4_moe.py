"""GLM-4.5 and its successors with plain attention. After the first few layers, each MLP is a mixture of experts."""

from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.projections import NormedQkvProjection, OutputProjection, QkvProjection
from vattn.workers.layers.sigmoid_experts import SigmoidMixtureOfExperts
from vattn.workers.models.llama import Llama, Projections


class Glm4Moe(Llama):
    def build_projections(self, context: LayerContext, name: str) -> Projections:
        projection = NormedQkvProjection if context.config.settings["use_qk_norm"] else QkvProjection
        return projection(context, name, context.config.attention_bias), OutputProjection(context, name, bias=False)

    def build_mlp(self, context: LayerContext, layer: int) -> GatedMlp | MixtureOfExperts:
        if context.config.moe and layer in context.config.moe.layers:
            return SigmoidMixtureOfExperts(context, f"model.layers.{layer}.mlp")
        return super().build_mlp(context, layer)
