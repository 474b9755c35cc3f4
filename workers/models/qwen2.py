"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from vattn.workers.layers.blocks import Layers, Projections
from vattn.workers.models.llama import Llama


class Qwen2(Llama):
    def load_projections(self, layers: Layers, name: str) -> Projections:
        return layers.projections(name, qkv_bias=True, out_bias=False)
