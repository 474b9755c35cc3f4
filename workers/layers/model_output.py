"""What follows a model's blocks: the final norm, or before the last pipeline stage, only the pending additions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Deferred, Residual
from vattn.workers.layers.norm import RmsNorm


def final_norm(context: LayerContext, name: str, offset: float = 0) -> Callable[[Residual], Deferred]:
    if context.is_last_stage:
        return RmsNorm(context, name, offset)
    context.leave_to_other_stages(name)
    return _WholeResidual


@dataclass(slots=True)
class _WholeResidual(Deferred):
    x: Residual

    def __len__(self) -> int:
        return len(self.x.tensor)

    def compute(self) -> Tensor:
        partial_sums = self.x.take_partial_sums()
        return self.x.tensor if partial_sums is None else self.x.tensor.add_(partial_sums.sum(0, dtype=torch.float32))
