"""Mixtral: Mistral with experts for its MLPs."""

from vattn.workers.layers.blocks import Layers
from vattn.workers.layers.experts import Experts
from vattn.workers.models.llama import Llama


class Mixtral(Llama):
    def load_mlp(self, layers: Layers, layer: int) -> Experts:
        return Experts(layers, f"model.layers.{layer}.block_sparse_moe", gate="w1", up="w3", down="w2")
