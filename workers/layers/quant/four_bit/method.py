"""Keeps a checkpoint's 4-bit matrices packed on a GPU, and widens them as they load anywhere else."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.checkpoint.weights import DUMMY_STD, Weights
from vattn.workers.kernels.capabilities import has_fp8, has_hopper_kernels
from vattn.workers.kernels.packed.layout import Encoding, PackedWeight, widen
from vattn.workers.kernels.packed.reference import PackedKernels
from vattn.workers.layers.deferred import Activations, computed
from vattn.workers.layers.quant.four_bit.awq import find_awq
from vattn.workers.layers.quant.four_bit.columns import Columns, arrange
from vattn.workers.layers.quant.four_bit.gptq import find_gptq, find_gptq_v2
from vattn.workers.layers.quant.four_bit.mxfp4 import find_mxfp4
from vattn.workers.layers.quant.four_bit.nvfp4 import find_nvfp4
from vattn.workers.layers.quant.four_bit.stored import Format, Module, StoredMatrix
from vattn.workers.layers.quant.four_bit.w4a16 import find_w4a16
from vattn.workers.layers.quant.fp8 import Fp8Method
from vattn.workers.layers.quant.matmul import ExpertsMatmul, Matmul
from vattn.workers.shard import Shard
from vattn.workers.spec.quantization import Quantization
from vattn.workers.spec.worker_config import WorkerConfig

log = logging.getLogger(__name__)

FORMATS: dict[str, tuple[Format, Encoding]] = {  # by `Quantization.format`
    "w4a16": (find_w4a16, Encoding.INT4),
    "awq": (find_awq, Encoding.INT4),
    "gptq": (find_gptq, Encoding.INT4),
    "gptq_v2": (find_gptq_v2, Encoding.INT4),
    "mxfp4": (find_mxfp4, Encoding.MXFP4),
    "nvfp4": (find_nvfp4, Encoding.NVFP4),
}
# For dummy weights: an entry of scales of 1, and the root mean square of the numbers that random codes stand for.
DUMMY = {
    Encoding.INT4: ((1, 8), 4.64),
    Encoding.MXFP4: ((127,) * 4, 2.93),
    Encoding.NVFP4: ((0x38,) * 4, 2.93),
}


class FourBitMethod(Fp8Method):
    """Some of these checkpoints have other layers in FP8. Those, and the unquantised ones, go to the base classes."""

    def __init__(self, weights: Weights, stored: Quantization, kernels: PackedKernels | None) -> None:
        """Without `kernels`, every matrix is widened."""
        super().__init__(weights, stored, keeps_fp8=bool(kernels and weights.checkpoint) and has_fp8(weights.device))
        self._stored, self._kernels = stored, kernels
        self._format, self._encoding = FORMATS[stored.format]
        self._warned = False

    @classmethod
    def for_model(cls, config: WorkerConfig, weights: Weights, shard: Shard) -> Self | None:
        stored = config.model.quantization
        return cls(weights, stored, packed_kernels(config, shard)) if stored and stored.format in FORMATS else None

    def quantizes(self, sources: Sequence[Source]) -> str | None:
        return self._encoding if self._packs(sources) else super().quantizes(sources)

    def declare_matmul(self, weight: Parameter, bias: Parameter | None) -> Matmul:
        if self._kernels and (columns := self._columns(weight)):
            packed = self._packed(weight, columns)
            return PackedMatmul(self._kernels, packed, self.declare_tensor(bias) if bias else None)
        self._warn_if_widened(weight.sources)
        return super().declare_matmul(weight, bias)

    def declare_experts(self, gate_up: Parameter, down: Parameter) -> ExpertsMatmul:
        if self._kernels and (first := self._columns(gate_up)) and (second := self._columns(down)):
            return functools.partial(
                self._kernels.fused_moe, gate_up=self._packed(gate_up, first), down=self._packed(down, second)
            )
        self._warn_if_widened([*gate_up.sources, *down.sources])
        return super().declare_experts(gate_up, down)

    def read(self, checkpoint: Checkpoint, source: Source) -> Tensor:
        if not (matrix := self._find(source)):
            return super().read(checkpoint, source)
        if not source.part:
            return torch.empty(source.local_shape)
        return widen(*matrix.unpack(source, self._weights.device)) * matrix.factor

    def _warn_if_widened(self, sources: Sequence[Source]) -> None:
        """Only for the first such matrix, since every layer is likely to have one."""
        if self._kernels and not self._warned and (packed := next(filter(self._find, sources), None)):
            self._warned = True
            log.warning(
                "%s is widened to 16 bits, and so is any matrix like it, since it shares a matmul with one that is "
                "not in 4 bits or has another activation order.",
                packed.name,
            )

    def _check_shape(self, checkpoint: Checkpoint, source: Source) -> None:
        if not self._find(source):  # which checks what it finds
            super()._check_shape(checkpoint, source)

    def _group_size(self, sources: Sequence[Source]) -> int | None:
        return None if any(map(self._find, sources)) else super()._group_size(sources)

    def _find(self, source: Source) -> StoredMatrix | None:
        checkpoint, name = self._weights.checkpoint, source.name.removesuffix(".weight")
        if not checkpoint or len(source.shape) != 2:
            return None
        outputs, inputs = source.shape
        return self._format(Module(checkpoint, name, outputs, inputs, self._stored.group_size, source.stacked))

    def _packs(self, sources: Sequence[Source]) -> bool:
        if not self._kernels:
            return False
        if self._weights.checkpoint:
            return all(map(self._find, sources))
        return all(self._stored.bits(source.name) == 4 for source in sources)

    def _columns(self, parameter: Parameter) -> Columns | None:
        """None if the parameter cannot stay packed."""
        sources, sizes = parameter.sources, self._encoding.group_sizes
        if not self._weights.checkpoint:
            return Columns(math.gcd(self._stored.group_size, sizes[0])) if self._packs(sources) else None
        groups = [matrix.groups_of(source) for source in sources if (matrix := self._find(source))]
        if len(groups) < len(sources):
            return None
        return arrange(torch.stack(groups).view(parameter.experts or 1, -1, parameter.shape[-1]), self._encoding)

    def _packed(self, parameter: Parameter, columns: Columns) -> PackedWeight:
        weights, ordered = self._weights, None if columns.order is None else columns.order.shape[1]
        weight = PackedWeight.allocate(
            weights.empty, self._encoding, parameter.shape, columns.group_size, weights.dtype, ordered
        )

        def load(sources: Sequence[Source]) -> None:
            if weight.order is not None and columns.order is not None:
                weight.order.copy_(columns.order.view_as(weight.order))
            matrices = [weight[expert] for expert in range(parameter.experts)] or [weight]
            start = 0
            for source in sources:
                matrix, first = divmod(start, weight.outputs)
                if weights.is_loading(source):
                    self._fill_packed(matrices[matrix], slice(first, first + source.rows), source)
                start += source.rows

        self._weights.declare(parameter, load if self._weights.checkpoint else lambda _: self._fill_random(weight))
        return weight

    def _fill_packed(self, out: PackedWeight, rows: slice, source: Source) -> None:
        matrix, device = self._find(source), self._weights.device
        assert matrix
        part = matrix.unpack(source, device)
        # A column of padding repeats some input's codes and scales. The kernel multiplies it by zero.
        inputs = (torch.arange(out.columns, device=device) if out.order is None else out.order).clamp(0, out.inputs - 1)
        groups = part.groups[inputs[:: out.group_size]]
        zeros = None if part.zeros is None else part.zeros[:, groups]
        out.store(rows, part.codes[:, inputs], part.scales[:, groups], zeros)
        out.channel_scales[rows] = matrix.factor * source.factor

    def _fill_random(self, out: PackedWeight) -> None:
        entry, spread = DUMMY[self._encoding]
        self._weights.fill_random_bytes(out.values)
        out.scales.copy_(out.scales.new_tensor(entry))
        out.channel_scales.fill_(DUMMY_STD / spread)
        if self._encoding is Encoding.INT4:
            # As in a checkpoint, the groups have the scale, since multiplying whole numbers takes less power. Half of
            # the scales are negative, which makes the weights' mean 0.
            out.scales[..., 0] = DUMMY_STD / spread
            out.scales[..., ::2, :, 0] *= -1
            out.channel_scales.fill_(1)


def packed_kernels(config: WorkerConfig, shard: Shard) -> PackedKernels | None:
    """None, with a notice, if this device cannot multiply by packed weights."""
    on_gpu = torch.device(config.device).type == "cuda"
    if on_gpu and config.dtype != "float32":
        from vattn.workers.kernels.packed import gpu, hopper

        return hopper if has_hopper_kernels(torch.device(config.device)) else gpu
    cause = "their kernels need --dtype bfloat16 or float16" if on_gpu else "only a GPU has kernels for them"
    notice = log.warning if shard.rank == 0 else log.debug
    notice("The 4-bit weights of %s are widened to %s, since %s.", config.model.name, config.dtype, cause)
    return None


class PackedMatmul(Matmul):
    def __init__(self, kernels: PackedKernels, weight: PackedWeight, bias: Tensor | None) -> None:
        self._kernels, self._weight, self._bias = kernels, weight, bias

    def __call__(self, x: Activations) -> Tensor:
        return self._kernels.matmul(computed(x), self._weight, self._bias)

    def silu_gated(self, x: Activations, for_fp8: bool) -> Tensor:
        return self._kernels.silu_gated(computed(x), self._weight, self._bias)

    def partial_sums(self, x: Activations) -> Tensor:
        return self._kernels.partial_sums(computed(x), self._weight, self._bias)

    def add_to_residual(self, residual: Tensor, x: Activations, shard: Shard) -> Tensor | None:
        return self.partial_sums(x) if shard.size == 1 else super().add_to_residual(residual, x, shard)
