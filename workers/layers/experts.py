"""A mixture of experts. Every rank holds a slice of every expert, so the ranks have equal work whatever is chosen."""

from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source, whole
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, computed


class MixtureOfExperts:
    def __init__(self, context: LayerContext, name: str, gate: str, up: str, down: str) -> None:
        """`gate`, `up` and `down` are what the checkpoint calls an expert's three matrices."""
        moe, hidden = context.config.moe, context.config.hidden_size
        assert moe
        intermediate, part = moe.intermediate_size, context.shard.part(moe.intermediate_size)
        gate_ups, downs = [], []
        for index in range(moe.experts):
            expert = f"{name}.experts.{index}"
            gate_ups += [Source(f"{expert}.{each}.weight", (intermediate, hidden), part) for each in (gate, up)]
            downs.append(Source(f"{expert}.{down}.weight", (hidden, intermediate), part, dim=1))
        self._router = context.quant.declare_unquantized_matmul(
            Parameter([whole(f"{name}.gate.weight", moe.experts, hidden)])
        )
        self._experts = context.quant.declare_experts(
            Parameter(gate_ups, experts=moe.experts), Parameter(downs, experts=moe.experts)
        )
        self._moe, self._shard, self._kernels = moe, context.shard, kernels_for(context.weights.device)

    def __call__(self, x: Activations) -> Tensor:
        x = computed(x)  # both the router and the experts read it
        topk_ids, topk_weights = self._kernels.select_experts(self._router(x), self._moe.top_k, self._moe.renormalize)
        return self._shard.all_reduce(self._experts(x, topk_ids, topk_weights))
