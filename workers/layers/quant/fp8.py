"""FP8 (e4m3) weights, with a scale for each tensor, output channel or block."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.kernels import fp8_reference
from vattn.workers.kernels.capabilities import has_fp8
from vattn.workers.kernels.dispatch import fp8_kernels_for
from vattn.workers.kernels.fp8 import FP8, MAX_UNQUANTIZED_ROWS, Fp8Activations, Fp8Weight
from vattn.workers.kernels.hopper.skinny_matmul import MAX_SKINNY_ROWS, SkinnyMatmul
from vattn.workers.kernels.hopper.tiled_matmul import TiledMatmul
from vattn.workers.layers.deferred import Activations, computed_for_fp8, computed_for_skinny_matmul
from vattn.workers.layers.quant.matmul import ExpertsMatmul, Matmul, suits_hopper_kernels
from vattn.workers.layers.quant.unquantized import QuantMethod
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.quantization import Quantization
from vattn.workers.spec.worker_config import WorkerConfig

log = logging.getLogger(__name__)

STORED_FP8 = "F8_E4M3"  # as safetensors names it
GROUP_SIZES = (32, 64, 128)  # how many inputs may share a scale in the kernels


class Fp8Method(QuantMethod):
    """Keeps the matrices that a checkpoint stores in FP8, or quantises those of an unquantised one as they load."""

    def __init__(self, weights: Weights, stored: Quantization | None, keeps_fp8: bool) -> None:
        """`stored` is what config.json says of the checkpoint. Without `keeps_fp8`, every matrix is dequantised."""
        super().__init__(weights)
        self._keeps_fp8 = keeps_fp8
        self._block = stored.block if stored else None
        self._fp8_checkpoint = weights.checkpoint if stored else None  # None if the weights are quantised at load

    @classmethod
    def for_model(cls, config: WorkerConfig, weights: Weights, shard: Shard) -> Self | None:
        stored, checkpoint = config.model.quantization, weights.checkpoint
        if (stored.format if stored else config.quantization) == "fp8":
            return cls(weights, stored, _can_keep_fp8(config, shard))
        if checkpoint and not stored and any(checkpoint.dtype(name) == STORED_FP8 for name in checkpoint):
            return cls(weights, stored, keeps_fp8=False)
        return None

    def quantizes(self, sources: Sequence[Source]) -> str | None:
        return None if self._group_size(sources) is None else "fp8"

    def declare_matmul(self, weight: Parameter, bias: Parameter | None) -> Matmul:
        group_size = self._group_size(weight.sources)
        if group_size is None:
            return super().declare_matmul(weight, bias)
        matrix, bias_tensor = self._fp8_weight(weight, group_size), self.declare_tensor(bias) if bias else None
        if not group_size and not bias and suits_hopper_kernels(matrix.values, self._weights.dtype):
            return HopperFp8Matmul(matrix, self._weights.dtype)
        return Fp8Matmul(matrix, bias_tensor)

    def declare_experts(self, gate_up: Parameter, down: Parameter) -> ExpertsMatmul:
        # One kernel reads both, so they are in FP8 together or not at all.
        down_group_size = self._group_size([*gate_up.sources, *down.sources])
        gate_up_group_size = self._group_size(gate_up.sources)
        if down_group_size is None or gate_up_group_size is None:
            return super().declare_experts(gate_up, down)
        return functools.partial(
            fp8_kernels_for(self._weights.device).fused_moe,
            gate_up=self._fp8_weight(gate_up, gate_up_group_size),
            down=self._fp8_weight(down, down_group_size),
        )

    def read(self, checkpoint: Checkpoint, source: Source) -> Tensor:
        if checkpoint.dtype(source.name) != STORED_FP8 or len(source.shape) != 2:
            return super().read(checkpoint, source)
        values = checkpoint.read_part(source).to(self._weights.device).float()
        return values * self._scales(checkpoint, source, group_size=1) if source.part else values

    def _group_size(self, sources: Sequence[Source]) -> int | None:
        """How many inputs share a scale on this rank: 0 for all of them. None if the sources cannot all be in FP8."""
        checkpoint = self._fp8_checkpoint
        if not self._keeps_fp8 or (checkpoint and any(checkpoint.dtype(each.name) != STORED_FP8 for each in sources)):
            return None
        if not self._block or (checkpoint and all(_stored_scales(checkpoint, each).shape[1] == 1 for each in sources)):
            return 0
        first_inputs = {source.part.start for source in sources if source.dim == 1}  # they may lie inside a block
        size = math.gcd(self._block[1], GROUP_SIZES[-1], *first_inputs)
        return size if size in GROUP_SIZES else None

    def _fp8_weight(self, parameter: Parameter, group_size: int) -> Fp8Weight:
        self._check_shapes(parameter)
        *experts, outputs, inputs = parameter.shape
        groups = -(-inputs // group_size) if group_size else 1
        scales = self._weights.empty((*experts, groups, outputs), torch.float32)
        weight = Fp8Weight(self._weights.empty(parameter.shape, FP8), scales, group_size)

        def load(sources: Sequence[Source]) -> None:
            matrices = [weight[expert] for expert in range(parameter.experts)] or [weight]
            sizes = [source.rows for source in sources[: len(sources) // len(matrices)]]
            for out, source in zip((rows for each in matrices for rows in each.split(sizes)), sources, strict=True):
                if self._weights.is_loading(source):
                    self._fill_fp8(out, source)

        self._weights.declare(parameter, load)
        return weight

    def _fill_fp8(self, out: Fp8Weight, source: Source) -> None:
        if checkpoint := self._fp8_checkpoint:
            values = checkpoint.read_part(source)
            scales = self._scales(checkpoint, source, out.group_size or source.shape[1]) * source.factor
        else:
            unquantized = torch.empty_like(out.values, dtype=torch.float32)
            self._fill(unquantized, source)
            quantized = fp8_reference.quantize(unquantized)
            values, scales = quantized.values, quantized.scales
        out.values.copy_(values)
        out.scales.copy_(scales.T)

    def _scales(self, checkpoint: Checkpoint, source: Source, group_size: int) -> Tensor:
        """The scales of this rank's part of a matrix: [outputs, groups of inputs], or what broadcasts to that."""
        device, (rows, columns) = self._weights.device, source.shape
        scales = _stored_scales(checkpoint, source).to(device)
        blocks = [(rows, columns), (1, columns), *filter(None, [self._block])]  # what may share a scale
        block = next((each for each in blocks if scales.shape == (-(-rows // each[0]), -(-columns // each[1]))), None)
        if not block:
            raise ConfigError(
                f"The scales of {source.name} have the shape {list(scales.shape)}, which is not one for its tensor, "
                "for each of its channels, or for each block of the size in config.json."
            )
        outputs, inputs = (source.part, range(columns)) if source.dim == 0 else (range(rows), source.part)
        scales = scales[torch.arange(outputs.start, outputs.stop, device=device) // block[0]]
        if scales.shape[1] == 1:
            return scales
        return scales[:, torch.arange(inputs.start, inputs.stop, group_size, device=device) // block[1]]


def _stored_scales(checkpoint: Checkpoint, source: Source) -> Tensor:
    """All of a matrix's scales, in two dimensions. Despite its name, weight_scale_inv is a factor too."""
    name = source.name
    found = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in checkpoint), None)
    if not found:
        raise ConfigError(f"The checkpoint has {name} in FP8, but neither {name}_scale nor {name}_scale_inv.")
    scales = checkpoint.read_scales(found)
    if stacked := source.stacked:
        if scales.shape[:1] != (stacked.experts,):
            raise ConfigError(f"{found} has the shape {list(scales.shape)}, but there are {stacked.experts} experts.")
        scales = scales[stacked.expert]
    return scales.reshape(len(scales) if scales.dim() else 1, -1)


def _can_keep_fp8(config: WorkerConfig, shard: Shard) -> bool:
    """Whether the matrices can be held in FP8 on this device. If not, it tells the user, or refuses the model."""
    device, notice = torch.device(config.device), log.warning if shard.rank == 0 else log.debug
    if has_fp8(device) and config.dtype != "float32":
        return True
    if config.quantization == "fp8" and device.type == "cpu":
        notice("A CPU has no FP8, so --quantization fp8 is emulated. It shows what the rounding does, but is slow.")
        return True
    cause = "FP8 matmuls need --dtype bfloat16 or float16" if has_fp8(device) else f"{device} has no FP8"
    if not config.model.quantization:
        raise ConfigError(f"--quantization fp8 cannot run: {cause}. It takes a GPU of compute capability 8.9 or more.")
    notice("The FP8 weights of %s are dequantised to %s, since %s.", config.model.name, config.dtype, cause)
    return False


class Fp8Matmul(Matmul):
    """It quantises its input too, unless that has so few rows that reading the weights takes all the time."""

    def __init__(self, weight: Fp8Weight, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self._kernels = fp8_kernels_for(weight.values.device)

    def __call__(self, x: Activations) -> Tensor:
        return self._kernels.matmul(self._quantized(computed_for_fp8(x)), self._weight, self._bias)

    def silu_gated(self, x: Activations, for_fp8: bool) -> Tensor | Fp8Activations:
        return self._silu_gated(computed_for_fp8(x), for_fp8)

    def add_to_residual(self, residual: Tensor, x: Activations, shard: Shard) -> Tensor | None:
        # It leaves no partial sums, because the norm that quantises for the next matmul cannot add them.
        if shard.size > 1:
            residual += shard.all_reduce(self(x))
        else:
            self._kernels.matmul(self._quantized(computed_for_fp8(x)), self._weight, self._bias, residual=residual)
        return None

    def _silu_gated(self, x: Tensor | Fp8Activations, for_fp8: bool) -> Tensor | Fp8Activations:
        x = self._quantized(x)
        if for_fp8 and isinstance(x, Fp8Activations):
            return self._kernels.gated_matmul_quantize(x, self._weight, self._bias)
        return self._kernels.matmul(x, self._weight, self._bias, gated=True)

    def _quantized(self, x: Tensor | Fp8Activations) -> Tensor | Fp8Activations:
        return x if isinstance(x, Fp8Activations) or len(x) <= MAX_UNQUANTIZED_ROWS else self._kernels.quantize(x)


class HopperFp8Matmul(Fp8Matmul):
    """Runs our own kernels on the shapes where they are faster than cuBLAS, and leaves the rest to the base class."""

    def __init__(self, weight: Fp8Weight, dtype: torch.dtype) -> None:
        super().__init__(weight, None)
        self._skinny = SkinnyMatmul(dtype, weight.values, weight.scales)
        self._tiled = TiledMatmul(dtype, weight.values, weight.scales)

    def __call__(self, x: Activations) -> Tensor:
        return self._skinny(computed_for_skinny_matmul(x)) if len(x) <= MAX_SKINNY_ROWS else super().__call__(x)

    def silu_gated(self, x: Activations, for_fp8: bool) -> Tensor | Fp8Activations:
        if len(x) <= MAX_SKINNY_ROWS:
            return self._skinny(computed_for_skinny_matmul(x), gated=True)
        rows = computed_for_fp8(x)
        if isinstance(rows, Fp8Activations) and (tiling := self._tiled.tiling_for(rows.values, gated=True)):
            return self._tiled(rows.values, tiling, gated=True, scales=rows.scales)
        return self._silu_gated(rows, for_fp8)

    def add_to_residual(self, residual: Tensor, x: Activations, shard: Shard) -> Tensor | None:
        if shard.size > 1 or len(x) > MAX_SKINNY_ROWS:
            return super().add_to_residual(residual, x, shard)
        self._skinny(computed_for_skinny_matmul(x), residual=residual)
        return None
