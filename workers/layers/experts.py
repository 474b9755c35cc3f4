"""A mixture of experts. Every rank routes every token, and one all-reduce adds up the ranks' results.

By default every rank holds a slice of every expert, so the ranks have equal work whatever is chosen. With expert
parallelism a rank holds some experts whole, and computes only the tokens that choose those.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source, Stacked, whole
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp, HeldExperts
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred, computed
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.quant.matmul import ExpertsMatmul


class MixtureOfExperts:
    """A shared expert runs in the experts' kernels as one more of them, if it has their size and their format.

    With expert parallelism it never does: the ranks slice it like a plain MLP, since every token needs it.

    The routing is a softmax, the shared expert has a gate, and the experts are plain. A subclass may override each.
    """

    shared_name = "shared_expert"

    def __init__(
        self, context: LayerContext, name: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
    ) -> None:
        """`gate`, `up` and `down` are what the checkpoint calls an expert's three matrices."""
        moe, quant, matrices = context.config.moe, context.quant, (gate, up, down)
        assert moe
        self._moe, self._shard, self._kernels = moe, context.shard, kernels_for(context.weights.device)
        self._expert_parallel = context.expert_parallel and context.shard.size > 1
        # This rank's experts, and its part of each one's intermediate dimension.
        self._held, self._part = range(moe.experts), context.shard.part(moe.intermediate_size)
        if self._expert_parallel:
            self._held, self._part = context.shard.own_part(moe.experts), range(moe.intermediate_size)
            if checkpoint := context.weights.checkpoint:
                checkpoint.excuse(*(f"{name}.experts.{n}." for n in range(moe.experts) if n not in self._held))
        experts = [self._matrices(context, f"{name}.experts", n, matrices) for n in self._held]
        self._shared_mlp, self._shared_is_expert = None, False
        if moe.shared_size:
            shared_name = f"{name}.{self.shared_name}"
            if moe.shared_size == moe.intermediate_size and not self._expert_parallel:
                shared = _separate(context, shared_name, moe.shared_size, self._part, matrices)
                self._shared_is_expert = quant.quantizes(shared) == quant.quantizes(experts[0])
                experts += [shared] * self._shared_is_expert
            if not self._shared_is_expert:
                unreduced = replace(context, shard=replace(context.shard, reduces=False))
                self._shared_mlp = GatedMlp(unreduced, shared_name, size=moe.shared_size)
        self._router = [quant.declare_tensor(each) for each in self._router_parameters(context, name)]
        self._experts: ExpertsMatmul = _no_experts
        if experts:
            held = HeldExperts(self._held.start, len(self._held), moe.experts) if self._expert_parallel else None
            matmul = quant.declare_experts(
                Parameter([source for expert in experts for source in expert[:-1]], experts=len(experts)),
                Parameter([expert[-1] for expert in experts], experts=len(experts)),
            )
            self._experts = functools.partial(matmul, mlp=self._declare_mlp(context, name)._replace(held=held))

    def _matrices(self, context: LayerContext, name: str, expert: int, matrices: Sequence[str]) -> list[Source]:
        """The sources of an expert's gate and up matrices, and last its down matrix."""
        checkpoint, size = context.weights.checkpoint, self._moe.intermediate_size
        if checkpoint and f"{name}.gate_up_proj" in checkpoint:
            return _stacked(context, name, size, self._part, Stacked(expert, self._moe.experts))
        return _separate(context, f"{name}.{expert}", size, self._part, matrices)

    def _declare_mlp(self, context: LayerContext, name: str) -> ExpertMlp:
        """The experts' activation, and this rank's biases."""
        return PLAIN_MLP

    def _router_parameters(self, context: LayerContext, name: str) -> list[Parameter]:
        """The router's weight, and then its bias if it has one."""
        moe, hidden = self._moe, context.config.hidden_size
        shared_gate = [whole(f"{name}.shared_expert_gate.weight", 1, hidden)] if moe.shared_size else []
        return [Parameter([whole(f"{name}.gate.weight", moe.experts, hidden), *shared_gate])]

    def __call__(self, x: Activations) -> Deferred:
        return _Mixed(self, x)

    def compute(self, x: Tensor) -> Tensor:
        logits = self._logits(x)
        out = self._experts(x, *self._routes(logits))
        if self._shared_mlp:
            out += self._gated(self._shared_mlp(x).compute(), logits)
        return self._shard.all_reduce(out)

    def add_to_residual(self, residual: Tensor, x: Tensor) -> Tensor | None:
        """Add the result to `residual` in place, or else return it as a partial sum for the next norm to add."""
        if self._shard.size > 1 or self._shared_mlp:
            return self.compute(x)[None]
        self._experts(x, *self._routes(self._logits(x)), residual=residual)
        return None

    def _logits(self, x: Tensor) -> Tensor:
        """Partial sums, in float32: the scores that decide the choice may be closer than 16 bits can tell."""
        return self._kernels.router_logits(x, *self._router)

    def _gated(self, shared_output: Tensor, logits: Tensor) -> Tensor:
        return shared_output.mul_(logits[:, :, self._moe.experts, None].sum(0).sigmoid())

    def _routes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        moe, shared = self._moe, self._shared_is_expert
        return self._kernels.select_experts(logits[:, :, : moe.experts + shared], moe.top_k, moe.renormalize, shared)


def _no_experts(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, residual: Tensor | None = None, mlp: ExpertMlp = PLAIN_MLP
) -> Tensor:
    """The `ExpertsMatmul` of a rank that holds none, because there are more ranks than experts."""
    return torch.zeros_like(x) if residual is None else residual


def _separate(context: LayerContext, name: str, size: int, part: range, matrices: Sequence[str]) -> list[Source]:
    """The gate, up and down matrices of an expert that has a tensor for each."""
    hidden = context.config.hidden_size
    gate, up, down = (f"{name}.{matrix}.weight" for matrix in matrices)
    return [Source(gate, (size, hidden), part), Source(up, (size, hidden), part), Source(down, (hidden, size), part, 1)]


def _stacked(context: LayerContext, name: str, size: int, part: range, place: Stacked) -> list[Source]:
    """The same, where one tensor holds all experts' gate and up matrices, and another their down matrices."""
    hidden, checkpoint = context.config.hidden_size, context.weights.checkpoint
    up_part = range(size + part.start, size + part.stop)
    if checkpoint and hidden != 2 * size and checkpoint.shape(f"{name}.gate_up_proj")[1:] == [hidden, 2 * size]:
        place = place._replace(transposed=True)  # as Qwen3-VL-MoE is published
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
