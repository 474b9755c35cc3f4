"""What follows a model's blocks: the final norm, or before the last pipeline stage, only the pending additions."""

from collections.abc import Callable
from dataclasses import dataclass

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
        return self.x.whole()
