"""Phi-3, Phi-3.5-mini and Phi-4: Llama, stored with one tensor for Q, K and V, and one for the MLP's gate and up."""

from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.linear import Split
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.projections import OutputProjection, QkvProjection
from vattn.workers.models.llama import Llama


def _in_one_tensor(name: str, projections: list[tuple[str, Split]]) -> list[tuple[str, Split]]:
    """The same projections, where the checkpoint has their outputs one after another under `name`."""
    total, start, outputs = sum(split.total for _, split in projections), 0, []
    for _, (size, part) in projections:
        outputs.append((name, Split(total, range(start + part.start, start + part.stop))))
        start += size
    return outputs


class FusedQkvProjection(QkvProjection):
    def _outputs(self, context: LayerContext, name: str) -> list[tuple[str, Split]]:
        return _in_one_tensor(f"{name}.qkv_proj", super()._outputs(context, name))


class FusedMlp(GatedMlp):
    def _gate_and_up(self, name: str, intermediate: Split) -> list[tuple[str, Split]]:
        return _in_one_tensor(f"{name}.gate_up_proj", super()._gate_and_up(name, intermediate))


class Phi3(Llama):
    def build_projections(self, context: LayerContext, name: str) -> tuple[QkvProjection, OutputProjection]:
        return FusedQkvProjection(context, name, bias=False), OutputProjection(context, name, bias=False)

    def build_mlp(self, context: LayerContext, layer: int) -> GatedMlp:
        return FusedMlp(context, f"model.layers.{layer}.mlp")
