"""Qwen3: Llama with a norm over each head of Q and K. In Qwen3-MoE, most or all of the MLPs are experts."""

from vattn.workers.layers.blocks import Layers, Mlp, Projections
from vattn.workers.layers.experts import Experts
from vattn.workers.models.llama import Llama


class Qwen3(Llama):
    def load_projections(self, layers: Layers, name: str) -> Projections:
        return layers.normed_projections(name)

    def load_mlp(self, layers: Layers, layer: int) -> Mlp | Experts:
        if layers.config.mixture and layer in layers.config.mixture.layers:
            return Experts(layers, f"model.layers.{layer}.mlp", "gate_proj", "up_proj", "down_proj")
        return super().load_mlp(layers, layer)
