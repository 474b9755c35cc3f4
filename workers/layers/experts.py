"""A mixture of experts. Every rank holds a slice of every expert, so the ranks have equal work whatever is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source, Stacked, whole
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred, computed
from vattn.workers.layers.mlp import GatedMlp

ROUTER_ALIGNMENT = 8  # cuBLAS has only slow kernels for a number of outputs that is no multiple of this


class MixtureOfExperts:
    """A shared expert runs in the experts' kernels as one more of them, if it has their size and their format."""

    def __init__(self, context: LayerContext, name: str, gate: str, up: str, down: str) -> None:
        """`gate`, `up` and `down` are what the checkpoint calls an expert's three matrices."""
        moe, hidden, quant = context.config.moe, context.config.hidden_size, context.quant
        assert moe
        checkpoint, size, matrices = context.weights.checkpoint, moe.intermediate_size, (gate, up, down)
        if checkpoint and f"{name}.experts.gate_up_proj" in checkpoint:
            experts = [_stacked(context, f"{name}.experts", size, Stacked(n, moe.experts)) for n in range(moe.experts)]
        else:
            experts = [_separate(context, f"{name}.experts.{n}", size, matrices) for n in range(moe.experts)]
        router = [whole(f"{name}.gate.weight", moe.experts, hidden)]
        self._shared_mlp = None
        if moe.shared_size:
            router.append(whole(f"{name}.shared_expert_gate.weight", 1, hidden))
            shared = _separate(context, f"{name}.shared_expert", moe.shared_size, matrices)
            if moe.shared_size == size and quant.quantizes(shared) == quant.quantizes(experts[0]):
                experts.append(shared)
            else:
                self._shared_mlp = GatedMlp(context, f"{name}.shared_expert", size=moe.shared_size)
        padding = -(moe.experts + 1) % ROUTER_ALIGNMENT if moe.shared_size else 0
        self._router = quant.declare_unquantized_matmul(Parameter(router, padding=padding))
        self._experts = quant.declare_experts(
            Parameter([source for expert in experts for source in expert[:2]], experts=len(experts)),
            Parameter([expert[2] for expert in experts], experts=len(experts)),
        )
        self._count = len(experts)
        self._moe, self._shard, self._kernels = moe, context.shard, kernels_for(context.weights.device)

    def __call__(self, x: Activations) -> Deferred:
        return _Mixed(self, x)

    def compute(self, x: Tensor) -> Tensor:
        logits = self._router(x)
        out = self._shard.all_reduce(self._experts(x, *self._routes(logits)))
        if self._shared_mlp:
            out.addcmul_(self._shared_mlp(x).compute(), logits[:, self._moe.experts, None].sigmoid())
        return out

    def add_to_residual(self, residual: Tensor, x: Tensor) -> Tensor | None:
        """Add the result to `residual` in place, or else return it as a partial sum for the next norm to add."""
        if self._shard.size > 1 or self._shared_mlp:
            return self.compute(x)[None]
        self._experts(x, *self._routes(self._router(x)), residual=residual)
        return None

    def _routes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        moe, shared = self._moe, self._count > self._moe.experts
        return self._kernels.select_experts(logits[:, : self._count], moe.top_k, moe.renormalize, shared)


def _separate(context: LayerContext, name: str, size: int, matrices: Sequence[str]) -> list[Source]:
    """The gate, up and down matrices of an expert that has a tensor for each."""
    hidden, part = context.config.hidden_size, context.shard.part(size)
    gate, up, down = (f"{name}.{matrix}.weight" for matrix in matrices)
    return [Source(gate, (size, hidden), part), Source(up, (size, hidden), part), Source(down, (hidden, size), part, 1)]


def _stacked(context: LayerContext, name: str, size: int, place: Stacked) -> list[Source]:
    """The same, where one tensor holds all experts' gate and up matrices, and another their down matrices."""
    hidden, part = context.config.hidden_size, context.shard.part(size)
    up_part = range(size + part.start, size + part.stop)
    gate_up = [Source(f"{name}.gate_up_proj", (2 * size, hidden), rows, stacked=place) for rows in (part, up_part)]
    return [*gate_up, Source(f"{name}.down_proj", (hidden, size), part, dim=1, stacked=place)]


@dataclass(slots=True)
class _Mixed(Deferred):
    layer: MixtureOfExperts
    x: Activations

    def __len__(self) -> int:
        return len(self.x)

    def compute(self) -> Tensor:
        return self.layer.compute(computed(self.x))

    def add_to_residual(self, residual: Tensor) -> Tensor | None:
        return self.layer.add_to_residual(residual, computed(self.x))
