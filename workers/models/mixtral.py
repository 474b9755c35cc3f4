"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.models.llama import Llama


class Mixtral(Llama):
    def build_mlp(self, context: LayerContext, layer: int) -> MixtureOfExperts:
        return MixtureOfExperts(context, f"model.layers.{layer}.block_sparse_moe", gate="w1", up="w3", down="w2")
