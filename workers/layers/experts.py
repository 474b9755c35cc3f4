"""A mixture of experts. Every rank holds a slice of every expert, so the ranks have equal work whatever is chosen."""

import functools
from typing import Any

from torch import Tensor

from vattn.workers.kernels.dispatch import fp8_kernels_for, kernels_for
from vattn.workers.layers.blocks import Layers
from vattn.workers.layers.linear import linear
from vattn.workers.shard import Shard


class Experts:
    reader = None  # both the router and the experts read its input

    def __init__(self, layers: Layers, name: str, gate: str, up: str, down: str) -> None:
        """`gate`, `up` and `down` are what the checkpoint calls an expert's three matrices."""
        weights, mixture, width = layers.weights, layers.config.mixture, layers.config.hidden_size
        assert mixture
        self._mixture, inner = mixture, mixture.intermediate_size
        part, count = layers.shard.part(inner), mixture.experts
        router = weights.get(f"{name}.gate.weight", (count, width))
        self._router = linear(router)
        gates, ups, downs = ([f"{name}.experts.{n}.{each}.weight" for n in range(count)] for each in (gate, up, down))
        shapes = (count, 2 * len(part), width), (count, width, len(part))

        def load(fill: Any, first: Any, second: Any) -> None:
            for expert in range(count):
                for rows, names in zip(first[expert].split([len(part)] * 2), (gates, ups), strict=True):
                    fill(rows, names[expert], (inner, width), part)
                fill(second[expert], downs[expert], (width, inner), part, dim=1)

        # One kernel reads both, so they are FP8 together or not at all. The second has the stricter terms.
        second = weights.empty_fp8(gates + ups + downs, shapes[1], part.start)
        first = second and weights.empty_fp8(gates + ups, shapes[0])
        if first and second:
            load(weights.fill_fp8, first, second)
            self._mix = functools.partial(fp8_kernels_for(router.device).fused_moe, gate_up=first, down=second)
        else:
            wide = [weights.empty(shape) for shape in shapes]
            load(weights.fill, *wide)
            self._mix = functools.partial(kernels_for(router.device).fused_moe, gate_up=wide[0], down=wide[1])

    def onto(self, residual: Tensor, x: Tensor, shard: Shard) -> None:
        mixture = self._mixture
        chosen, shares = kernels_for(x.device).select_experts(self._router(x), mixture.chosen, mixture.renormalised)
        residual += shard.all_reduce(self._mix(x, chosen, shares))
