"""A mixture of experts with DeepSeek V3's routing, which GLM has too. `select_grouped_experts` defines it."""

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source, whole
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.experts import MixtureOfExperts


class SigmoidMixtureOfExperts(MixtureOfExperts):
    """Its shared expert has no gate."""

    shared_name = "shared_experts"

    def __init__(self, context: LayerContext, name: str) -> None:
        super().__init__(context, name)
        experts = self._moe.experts
        bias = Source(f"{name}.gate.e_score_correction_bias", (experts,), range(experts), dummy_value=0)
        self._bias = context.quant.declare_tensor(Parameter([bias], torch.float32))

    def _router_parameters(self, context: LayerContext, name: str) -> list[Parameter]:
        return [Parameter([whole(f"{name}.gate.weight", self._moe.experts, context.config.hidden_size)])]

    def _gated(self, shared_output: Tensor, logits: Tensor) -> Tensor:
        return shared_output

    def _routes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.select_grouped_experts(logits, self._bias, self._moe, self._shared_is_expert)
