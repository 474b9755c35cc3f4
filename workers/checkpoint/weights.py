"""Reads the slices of a checkpoint that one rank needs, straight onto its device."""

import contextlib
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.kernels.fp8 import FP8, Fp8Weight
from vattn.workers.kernels.fp8_reference import quantize
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import weight_files
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.quantization import CAN_RUN, Fp8Format

DUMMY_RANGE = 1e-3
STORED_FP8 = "F8_E4M3"
CACHE_SCALE = re.compile(r"(?P<layer>.*\.self_attn)\.(?P<of>k|v|kv)_(scale|proj\.(output|k|v)_scale)")
GROUPS = (32, 64, 128)  # of inputs with one scale, that the kernels take


class Weights:
    """With no checkpoint, every tensor is random. With an arena, that is where they are kept."""

    def __init__(
        self,
        checkpoint: dict[str, Any] | None,
        dtype: torch.dtype,
        arena: Arena | None,
        stored: Fp8Format | None = None,
        fp8: bool = False,
    ) -> None:
        """With `fp8`, the matrices that are `stored` so stay so, and all of an unquantised model's become so."""
        self._checkpoint = checkpoint  # the open file of each tensor
        self.dtype, self._arena = dtype, arena
        self._fp8, self._quantises = fp8, stored is None or checkpoint is None
        self._block = stored.block if stored else None
        self._factors: dict[str, float] = {}  # that tensors are multiplied by
        self._random = torch.Generator(self.empty((0,)).device).manual_seed(0)

    def fold_cache_scales(self) -> None:
        """A checkpoint may say by how much to divide a layer's K and V, so that they suit FP8's range.

        Dividing their projections, and multiplying those of Q and the output, does that at no cost in any kernel.
        Only the range matters to a floating-point number, so a scale is rounded up to a power of two, which is exact.
        """
        for name in self._checkpoint or ():
            found = CACHE_SCALE.fullmatch(name)
            if not found or not 0 < (scale := self._positive(name).max().item()) < math.inf:
                continue
            layer, factor = found["layer"], 2.0 ** math.ceil(math.log2(scale))
            if "v" in found["of"]:
                self._factors |= {f"{layer}.v_proj.{kind}": 1 / factor for kind in ("weight", "bias")}
                self._factors[f"{layer}.o_proj.weight"] = factor
            if "k" in found["of"]:
                last = "norm" if self.has(f"{layer}.k_norm.weight") else "proj"
                for kind in ("weight", "bias"):
                    self._factors |= {f"{layer}.q_{last}.{kind}": factor, f"{layer}.k_{last}.{kind}": 1 / factor}

    @property
    def random(self) -> bool:
        return self._checkpoint is None

    def has(self, name: str) -> bool:
        return self._checkpoint is not None and name in self._checkpoint

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        return self._arena.empty(shape, dtype) if self._arena else torch.empty(shape, dtype=dtype)

    def get(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        """The tensor, which must have `shape`, or its `part` along `dim`."""
        part = range(shape[dim]) if part is None else part
        return self.fill(self.empty((*shape[:dim], len(part), *shape[dim + 1 :])), name, shape, part, dim)

    def fill(
        self, out: Tensor, name: str, shape: tuple[int, ...], part: range, dim: int = 0, offset: float = 0
    ) -> Tensor:
        """What is stored in FP8 is widened. `offset` is added to it."""
        if self._checkpoint is None:
            return out.uniform_(-DUMMY_RANGE, DUMMY_RANGE, generator=self._random).add_(offset)
        values = self._read(name, shape, part, dim)
        if part and values.dtype == FP8:
            values = values.to(out.device).float() * self._scales(name, shape, part, dim, 1, out.device)
        if part:
            out.copy_(values)
        if offset:
            out += offset
        return out.mul_(self._factors[name]) if name in self._factors else out

    def empty_fp8(self, names: Collection[str], shape: tuple[int, ...], first_input: int = 0) -> Fp8Weight | None:
        """Room for this rank's parts of some matrices; None unless they can all be FP8."""
        if not self._fp8 or not (self._quantises or all(map(self._is_fp8, names))):
            return None
        group, (*experts, outputs, inputs) = 0, shape
        if self._block and (self.random or any(self._stored_scales(name).shape[1] > 1 for name in names)):
            group = math.gcd(self._block[1], first_input, GROUPS[-1])  # a rank's part may begin inside a block
            if group not in GROUPS:
                return None
        scales = self.empty((*experts, -(-inputs // group) if group else 1, outputs), torch.float32)
        return Fp8Weight(self.empty(shape, FP8), scales, group)

    def fill_fp8(self, out: Fp8Weight, name: str, shape: tuple[int, int], part: range, dim: int = 0) -> None:
        if self._quantises:
            rows = quantize(self.fill(torch.empty_like(out.values, dtype=torch.float32), name, shape, part, dim))
            values, scales = rows.values, rows.scales
        else:
            values = self._read(name, shape, part, dim)
            scales = self._scales(name, shape, part, dim, out.group_size or shape[1], out.scales.device)
            scales = scales * self._factors.get(name, 1)
        out.values.copy_(values)
        out.scales.copy_(scales.T)

    def _is_fp8(self, name: str) -> bool:
        return bool(self._stored(name).get_dtype() == STORED_FP8)

    def _stored(self, name: str) -> Any:
        if self._checkpoint is None or name not in self._checkpoint:
            raise ConfigError(f"The checkpoint lacks the weight {name}.")
        return self._checkpoint[name].get_slice(name)

    def _read(self, name: str, shape: tuple[int, ...], part: range, dim: int) -> Tensor:
        stored = self._stored(name)
        if tuple(stored.get_shape()) != shape:
            raise ConfigError(f"{name} has the shape {stored.get_shape()}, but config.json implies {list(shape)}.")
        if stored.get_dtype() not in ("BF16", "F16", "F32", "F64") and not (self._is_fp8(name) and len(shape) == 2):
            raise ConfigError(f"{name} is stored as {stored.get_dtype()}; {CAN_RUN}.")
        values: Tensor = stored[(slice(None),) * dim + (slice(part.start, part.stop),)] if part else torch.empty(0)
        return values

    def _positive(self, name: str) -> Tensor:
        assert self._checkpoint
        scales: Tensor = self._checkpoint[name].get_tensor(name)
        if not (scales.is_floating_point() and scales.numel() and (scales.float() >= 0).all()):
            raise ConfigError(f"{name} must hold floating-point numbers that are not negative.")
        return scales.float()

    def _stored_scales(self, name: str) -> Tensor:
        """As a matrix. Despite its name, weight_scale_inv is a factor too."""
        found = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if self.has(each)), None)
        if not found:
            raise ConfigError(f"The checkpoint has {name} in FP8, but neither {name}_scale nor {name}_scale_inv.")
        scales = self._positive(found)
        return scales.reshape(len(scales) if scales.dim() else 1, -1)

    def _scales(
        self, name: str, shape: tuple[int, ...], part: range, dim: int, group: int, device: torch.device
    ) -> Tensor:
        """[outputs, groups of inputs] of a matrix's part, or what broadcasts to that."""
        scales = self._stored_scales(name).to(device)
        forms = [shape, (1, shape[1]), *filter(None, [self._block])]  # what shares a scale
        block = next((form for form in forms if scales.shape == (-(-shape[0] // form[0]), -(-shape[1] // form[1]))), ())
        if not block:
            raise ConfigError(
                f"The scales of {name} have the shape {list(scales.shape)}, which is not one for its tensor, for each "
                "of its channels, or for each block of the size in config.json."
            )
        outputs, inputs = (part, range(shape[1])) if dim == 0 else (range(shape[0]), part)
        scales = scales[torch.arange(outputs.start, outputs.stop, device=device) // block[0]]
        if scales.shape[1] == 1:
            return scales
        return scales[:, torch.arange(inputs.start, inputs.stop, group, device=device) // block[1]]


@contextlib.contextmanager
def open_weights(
    model: ModelConfig, load_format: str, dtype: torch.dtype, arena: Arena | None, fp8: bool = False
) -> Iterator[Weights]:
    if load_format == "dummy":
        yield Weights(None, dtype, arena, model.fp8, fp8)
        return
    with contextlib.ExitStack() as files:
        checkpoint: dict[str, Any] = {}
        for path in weight_files(model.name, model.revision):
            try:
                file = files.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"Cannot read {path} ({error}); is it downloaded whole?") from error
            checkpoint |= dict.fromkeys(file.keys(), file)
        yield Weights(checkpoint, dtype, arena, model.fp8, fp8)
