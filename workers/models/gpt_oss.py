"""gpt-oss: Llama with attention sinks, a sliding window in every other layer, and experts that have biases."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vattn.workers.attention.backend import Scores
from vattn.workers.attention.latent import Qkv
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.parameter import Parameter, Source, Stacked, whole
from vattn.workers.kernels.expert_mlp import ExpertMlp
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.models.llama import Llama


class Experts(MixtureOfExperts):
    """Each tensor holds all experts. The gate and up channels alternate there, and stay so in memory."""

    def _declare_mlp(self, context: LayerContext, name: str) -> ExpertMlp:
        count, size, hidden = self._moe.experts, self._moe.intermediate_size, context.config.hidden_size
        part, dim = (self._held, 0) if self._expert_parallel else (self._gate_up_rows(), 1)
        gate_up_bias = Source(f"{name}.experts.gate_up_proj_bias", (count, 2 * size), part, dim)
        down_bias = Source(f"{name}.experts.down_proj_bias", (count, hidden), self._held)
        adds_down_bias = self._expert_parallel or context.shard.rank == 0  # so that the sum over the ranks has it once
        return ExpertMlp(
            "clamped",
            float(context.config.settings["swiglu_limit"]),
            context.quant.declare_tensor(Parameter([gate_up_bias])),
            context.quant.declare_tensor(Parameter([down_bias])) if adds_down_bias else None,
        )

    def _gate_up_rows(self) -> range:
        return range(2 * self._part.start, 2 * self._part.stop)

    def _matrices(self, context: LayerContext, name: str, expert: int, matrices: Sequence[str]) -> list[Source]:
        size, hidden = self._moe.intermediate_size, context.config.hidden_size
        place = Stacked(expert, self._moe.experts, transposed=True)  # MXFP4 has tensors of its own, which are not
        return [
            Source(f"{name}.gate_up_proj", (2 * size, hidden), self._gate_up_rows(), stacked=place),
            Source(f"{name}.down_proj", (hidden, size), self._part, dim=1, stacked=place),
        ]

    def _router_parameters(self, context: LayerContext, name: str) -> list[Parameter]:
        weight = whole(f"{name}.router.weight", self._moe.experts, context.config.hidden_size)
        bias = whole(f"{name}.router.bias", self._moe.experts)
        return [Parameter([weight]), Parameter([bias])]


class GptOss(Llama):
    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        heads, self._scores = context.config.heads, {}
        for layer in context.layers:
            sinks = Source(f"model.layers.{layer}.self_attn.sinks", (heads,), context.shard.part(heads))
            self._scores[layer] = Scores(sinks=context.quant.declare_tensor(Parameter([sinks], torch.float32)))

    def build_mlp(self, context: LayerContext, layer: int) -> Experts:
        return Experts(context, f"model.layers.{layer}.mlp")

    def attend_with(self, attention: StepAttention) -> Callable[[int, Qkv], Tensor]:
        return lambda layer, qkv: attention(layer, qkv, self._scores[layer])
