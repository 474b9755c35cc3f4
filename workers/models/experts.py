"""A mixture of experts. Every rank holds a slice of every expert, so the ranks have equal work whatever is chosen."""

from torch import Tensor

from vattn.workers.kernels import kernels_for
from vattn.workers.models.layers import Layers
from vattn.workers.models.linear import Linear
from vattn.workers.shard import Shard


class Experts:
    def __init__(self, layers: Layers, name: str, gate: str, up: str, down: str) -> None:
        """`gate`, `up` and `down` are what the checkpoint calls an expert's three matrices."""
        weights, mixture, width = layers.weights, layers.config.mixture, layers.config.hidden_size
        assert mixture
        self._mixture, inner = mixture, mixture.intermediate_size
        part = layers.shard.part(inner)
        self._router = Linear(weights.get(f"{name}.gate.weight", (mixture.experts, width)), None)
        self._gate_up = weights.empty((mixture.experts, 2 * len(part), width))
        self._down = weights.empty((mixture.experts, width, len(part)))
        for expert in range(mixture.experts):
            for rows, matrix in zip(self._gate_up[expert].chunk(2), (gate, up), strict=True):
                weights.fill(rows, f"{name}.experts.{expert}.{matrix}.weight", (inner, width), part)
            weights.fill(self._down[expert], f"{name}.experts.{expert}.{down}.weight", (width, inner), part, dim=1)

    def onto(self, residual: Tensor, x: Tensor, shard: Shard) -> None:
        kernels = kernels_for(x.device)
        chosen, shares = kernels.route(self._router(x), self._mixture.chosen, self._mixture.renormalised)
        residual += shard.all_reduce(kernels.mix_experts(x, chosen, shares, self._gate_up, self._down))
