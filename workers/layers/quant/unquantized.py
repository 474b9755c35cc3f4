"""Weights in the model's own dtype: bfloat16, float16 or float32."""

import functools
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.checkpoint.reader import FLOAT_DTYPES, Checkpoint
from vattn.workers.checkpoint.uploader import Uploader
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.kernels.hopper.narrow_matmul import NarrowMatmul
from vattn.workers.kernels.hopper.skinny_matmul import MAX_SKINNY_ROWS, SkinnyMatmul
from vattn.workers.kernels.hopper.tiled_matmul import TiledMatmul
from vattn.workers.layers.deferred import Activations, computed, computed_for_skinny_matmul
from vattn.workers.layers.quant.matmul import ExpertsMatmul, Matmul, suits_hopper_kernels
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.quantization import SUPPORTED_FORMATS
from vattn.workers.spec.worker_config import WorkerConfig


class QuantMethod:
    """The base of the quantisation methods. By itself it quantises nothing, as each does for some weights.

    Each `declare_` method allocates a parameter's memory, and says how to fill it when the checkpoint is loaded. A
    format overrides `declare_matmul` and `declare_experts`, and `read` to dequantise what it cannot keep as stored.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    @classmethod
    def for_model(cls, config: WorkerConfig, weights: Weights, shard: Shard) -> Self | None:
        """None if the model is not for this method."""
        return cls(weights)

    def quantizes(self, sources: Sequence[Source]) -> str | None:
        """The format that a parameter of these sources would be quantised to. A layer joins only those of one."""
        return None

    def declare_matmul(self, weight: Parameter, bias: Parameter | None) -> Matmul:
        """For a linear layer of attention or of an MLP."""
        return self.declare_unquantized_matmul(weight, bias)

    def declare_experts(self, gate_up: Parameter, down: Parameter) -> ExpertsMatmul:
        fused_moe = kernels_for(self._weights.device).fused_moe
        return functools.partial(fused_moe, gate_up=self.declare_tensor(gate_up), down=self.declare_tensor(down))

    def declare_unquantized_matmul(self, weight: Parameter, bias: Parameter | None = None) -> Matmul:
        """For a linear layer that is never quantised, such as the output head."""
        if not _suits_one_dnn(self._weights.device, self._weights.dtype):
            return matmul_with(self.declare_tensor(weight), self.declare_tensor(bias) if bias else None)

        def load(sources: Sequence[Source]) -> None:
            plain = in_arena
            if plain is None:
                plain = matmul.plain_weight() if self._weights.updates else self._weights.empty(weight.shape)
            self._fill_all(plain, sources)
            matmul.keep_reordered(plain)

        self._check_shapes(weight)
        # oneDNN's copy is on torch's heap, so a successor could not map it.
        in_arena = self._weights.empty(weight.shape) if self._weights.has_arena else None
        self._weights.declare(weight, load)
        matmul = OneDnnMatmul(torch.empty(0), self.declare_tensor(bias) if bias else None)
        return matmul

    def declare_tensor(self, parameter: Parameter) -> Tensor:
        """For a parameter that is held as a plain tensor, such as a norm's weight, a bias or the embedding."""
        self._check_shapes(parameter)
        tensor = self._weights.empty(parameter.shape, parameter.dtype)
        rows = tensor.flatten(0, 1) if parameter.experts else tensor
        self._weights.declare(parameter, functools.partial(self._fill_all, rows, padding_value=parameter.padding_value))
        return tensor

    def read(self, checkpoint: Checkpoint, source: Source) -> Tensor:
        """The values of this rank's part of a stored tensor, in any floating-point dtype and on any device."""
        if (dtype := checkpoint.dtype(source.name)) not in FLOAT_DTYPES:
            raise ConfigError(f"{source.name} is stored as {dtype}; {SUPPORTED_FORMATS}.")
        return checkpoint.read_part(source)

    def _check_shapes(self, parameter: Parameter) -> None:
        """This comes before the allocation, so that a wrong config.json is not reported as a lack of memory."""
        if checkpoint := self._weights.checkpoint:
            for source in parameter.sources:
                self._check_shape(checkpoint, source)

    def _check_shape(self, checkpoint: Checkpoint, source: Source) -> None:
        checkpoint.check_shape(source)

    def _fill_all(self, out: Tensor, sources: Sequence[Source], padding_value: float = 0) -> None:
        start = 0
        for source in sources:
            if self._weights.is_loading(source):
                self._fill(out[start : start + source.rows], source, self._weights.uploader)
            start += source.rows
        if self._weights.uploader:
            self._weights.uploader.finish()
        out[start:] = padding_value

    def _fill(self, out: Tensor, source: Source, uploader: Uploader | None = None) -> None:
        """With an `uploader`, the caller must wait for that to finish before it reads `out`."""
        values = self._values(source)
        is_plain_copy = source.copies == source.factor == 1 and not source.offset
        if uploader and is_plain_copy and values is not None and uploader.suits(values):
            uploader.start_copy(out, values)
        elif values is not None:
            copies = out.view(source.copies, *source.local_shape)
            copies[0].copy_(values)
            copies[1:] = copies[0]
            if source.offset:
                out += source.offset
        else:
            self._weights.fill_dummy(out, source)
        if source.factor != 1:
            out *= source.factor

    def _values(self, source: Source) -> Tensor | None:
        """None for dummy weights."""
        weights = self._weights
        if weights.updates:
            return source.part_of(weights.updates[source.name])
        return self.read(weights.checkpoint, source) if weights.checkpoint else None


def matmul_with(weight: Tensor, bias: Tensor | None = None) -> Matmul:
    """The fastest matmul for a weight, [outputs, inputs], that stays where it is."""
    if suits_hopper_kernels(weight, weight.dtype):
        return HopperMatmul(weight, bias)
    return OneDnnMatmul(weight, bias) if _suits_one_dnn(weight.device, weight.dtype) else TorchMatmul(weight, bias)


class TorchMatmul(Matmul):
    """On a GPU this is cuBLAS, whose warm-up watches for calls of `F.linear` and `addmm_`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Activations) -> Tensor:
        return F.linear(computed(x), self._weight, self._bias)

    def add_to_residual(self, residual: Tensor, x: Activations, shard: Shard) -> Tensor | None:
        if shard.size > 1 or self._bias is not None:
            return super().add_to_residual(residual, x, shard)
        residual.addmm_(computed(x), self._weight.T)
        return None


class HopperMatmul(TorchMatmul):
    """Runs our own kernels on the shapes where they are faster than cuBLAS, and leaves the rest to the base class."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._skinny, self._narrow = SkinnyMatmul(weight.dtype, weight, bias=bias), NarrowMatmul(weight, bias)
        self._tiled = TiledMatmul(weight.dtype, weight) if bias is None else None

    def __call__(self, x: Activations) -> Tensor:
        if self._narrow.suits(len(x)):
            return self._narrow(computed(x))
        return self._skinny(computed_for_skinny_matmul(x)) if 0 < len(x) <= MAX_SKINNY_ROWS else super().__call__(x)

    def silu_gated(self, x: Activations, for_fp8: bool) -> Tensor:
        return self._gated(x, gelu=False)

    def gelu_gated(self, x: Activations) -> Tensor:
        return self._gated(x, gelu=True)

    def partial_sums(self, x: Activations) -> Tensor:
        partial_sums = self._split_k(x := computed(x))
        return self(x)[None] if partial_sums is None else partial_sums

    def add_to_residual(self, residual: Tensor, x: Activations, shard: Shard) -> Tensor | None:
        x = computed(x)
        if shard.size == 1 and (partial_sums := self._split_k(x)) is not None:
            return partial_sums
        if shard.size == 1 and len(x) <= MAX_SKINNY_ROWS:
            self._skinny(x, residual=residual)
            return None
        return super().add_to_residual(residual, x, shard)

    def _gated(self, x: Activations, gelu: bool) -> Tensor:
        if self._narrow.suits(len(x)):
            return self._narrow(computed(x), gated=True, gelu=gelu)
        if len(x) <= MAX_SKINNY_ROWS:
            return self._skinny(computed_for_skinny_matmul(x), gated=True, gelu=gelu)
        x, kernels = computed(x), kernels_for(self._weight.device)
        if self._tiled and (tiling := self._tiled.tiling_for(x, gated=True)):
            return self._tiled(x, tiling, gated=True, gelu=gelu)
        return kernels.gelu_mul(self(x)) if gelu else kernels.silu_mul(self(x))

    def _split_k(self, x: Tensor) -> Tensor | None:
        """The partial sums of a split-K matmul, or None if that is not the fastest."""
        if self._narrow.suits(len(x), may_split=True):
            return self._narrow.partial_sums(x)
        if self._tiled and (tiling := self._tiled.tiling_for(x, gated=False)):
            return self._tiled(x, tiling, gated=False)
        return None


def _suits_one_dnn(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


class OneDnnMatmul(Matmul):
    """For float32 on a CPU. Torch would use its BLAS, which is two to three times slower on AMD processors."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def keep_reordered(self, weight: Tensor) -> None:
        """Take a copy of this weight, in the layout that oneDNN reads fastest."""
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)

    def plain_weight(self) -> Tensor:
        """A copy of the weight that it keeps, in the usual layout."""
        return self._weight.to_dense()

    def __call__(self, x: Activations) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(computed(x), self._weight, self._bias, "none", [], "")
        return result
