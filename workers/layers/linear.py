"""Linear layers, split over the ranks as in Megatron-LM: first by their outputs, and then by their inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source, whole
from vattn.workers.kernels.fp8 import Fp8Activations
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred
from vattn.workers.layers.quant.matmul import Matmul
from vattn.workers.shard import Shard


class Split(NamedTuple):
    """The dimension of a matrix that the ranks divide."""

    total: int
    part: range  # this rank's


class ColumnParallelLinear:
    """One or more projections of the same input, as one matmul. Each rank computes a part of each one's outputs."""

    def __init__(self, context: LayerContext, inputs: int, outputs: Sequence[tuple[str, Split]], bias: bool) -> None:
        """`outputs` gives each projection's name in the checkpoint, and its outputs."""
        weights = [Source(f"{name}.weight", (total, inputs), part) for name, (total, part) in outputs]
        biases = [Source(f"{name}.bias", (total,), part) for name, (total, part) in outputs]
        self._matmul = context.declare_linear(Parameter(weights), Parameter(biases) if bias else None)

    def __call__(self, x: Activations) -> Tensor:
        return self._matmul(x)

    def silu_gated(self, x: Activations) -> Deferred:
        """The first half of the outputs, through SiLU, times the second half."""
        return _SiluGated(self._matmul, x)

    def gelu_gated(self, x: Activations) -> Tensor:
        return self._matmul.gelu_gated(x)


def replicated_linear(
    context: LayerContext, inputs: int, outputs: Mapping[str, int], bias: bool = False
) -> ColumnParallelLinear:
    """Projections that every rank computes whole. `outputs` gives each one's size by its name."""
    return ColumnParallelLinear(context, inputs, [(name, Split(n, range(n))) for name, n in outputs.items()], bias)


class RowParallelLinear:
    """A projection whose inputs are split over the ranks. Its result is the sum of the ranks' products."""

    def __init__(self, context: LayerContext, name: str, inputs: Split, outputs: int, bias: bool) -> None:
        weight = Parameter([Source(f"{name}.weight", (outputs, inputs.total), inputs.part, dim=1)])
        adds_bias = bias and context.shard.rank == 0  # so that the sum over the ranks has it once
        self._matmul = context.declare_linear(
            weight, Parameter([whole(f"{name}.bias", outputs)]) if adds_bias else None
        )
        self._shard = context.shard

    def __call__(self, x: Activations) -> Deferred:
        return _SumOverRanks(self._matmul, x, self._shard)


@dataclass(slots=True)
class _SiluGated(Deferred):
    matmul: Matmul
    x: Activations

    def __len__(self) -> int:
        return len(self.x)

    def compute(self) -> Tensor:
        result = self.matmul.silu_gated(self.x, for_fp8=False)
        assert isinstance(result, Tensor)
        return result

    def compute_for_fp8(self) -> Tensor | Fp8Activations:
        return self.matmul.silu_gated(self.x, for_fp8=True)


@dataclass(slots=True)
class _SumOverRanks(Deferred):
    matmul: Matmul
    x: Activations
    shard: Shard

    def __len__(self) -> int:
        return len(self.x)

    def compute(self) -> Tensor:
        return self.shard.all_reduce(self.matmul(self.x))

    def compute_partial_sums(self) -> Tensor:
        return self.matmul.partial_sums(self.x) if self.shard.size == 1 else self.compute()[None]

    def add_to_residual(self, residual: Tensor) -> Tensor | None:
        return self.matmul.add_to_residual(residual, self.x, self.shard)
