"""A mixture of experts with DeepSeek V3's routing, which GLM has too. `select_grouped_experts` defines it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source, whole
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.experts import MixtureOfExperts


class SigmoidMixtureOfExperts(MixtureOfExperts):
    """Its shared expert has no gate."""

    shared_name = "shared_experts"

    def _declare_router(self, context: LayerContext, name: str) -> Callable[[Tensor], Tensor]:
        """It runs in float32, as in training: the scores that decide the choice are closer than 16 bits can tell."""
        experts, declare = self._moe.experts, context.quant.declare_tensor
        weight = declare(Parameter([whole(f"{name}.gate.weight", experts, context.config.hidden_size)], torch.float32))
        bias = Source(f"{name}.gate.e_score_correction_bias", (experts,), range(experts), dummy_value=0)
        self._bias = declare(Parameter([bias], torch.float32))
        return lambda x: F.linear(x.float(), weight)

    def _gated(self, shared_output: Tensor, logits: Tensor) -> Tensor:
        return shared_output

    def _routes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.select_grouped_experts(logits, self._bias, self._moe, self._shared_is_expert)
