"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.projections import OutputProjection, QkvProjection
from vattn.workers.models.llama import Llama


class Qwen2(Llama):
    def build_projections(self, context: LayerContext, name: str) -> tuple[QkvProjection, OutputProjection]:
        return QkvProjection(context, name, bias=True), OutputProjection(context, name, bias=False)
