"""Reads the slices of a checkpoint that one rank needs, straight onto its device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from vattn.kvmem.arena import Arena
from vattn.workers.errors import ConfigError
from vattn.workers.models.config import ModelConfig
from vattn.workers.models.files import weight_files

DUMMY_RANGE = 1e-3


class Weights:
    """With no checkpoint, every tensor is random. With an arena, that is where they are kept."""

    def __init__(self, checkpoint: dict[str, Any] | None, dtype: torch.dtype, arena: Arena | None) -> None:
        self._checkpoint = checkpoint  # the open file of each tensor
        self._dtype, self._arena = dtype, arena
        self._random = torch.Generator(self.empty((0,)).device).manual_seed(0)

    @property
    def random(self) -> bool:
        return self._checkpoint is None

    def has(self, name: str) -> bool:
        return self._checkpoint is not None and name in self._checkpoint

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self._dtype
        return self._arena.empty(shape, dtype) if self._arena else torch.empty(shape, dtype=dtype)

    def get(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> torch.Tensor:
        """The tensor, which must have `shape`, or its `part` along `dim`."""
        part = range(shape[dim]) if part is None else part
        return self.fill(self.empty((*shape[:dim], len(part), *shape[dim + 1 :])), name, shape, part, dim)

    def fill(self, out: torch.Tensor, name: str, shape: tuple[int, ...], part: range, dim: int = 0) -> torch.Tensor:
        if self._checkpoint is None:
            return out.uniform_(-DUMMY_RANGE, DUMMY_RANGE, generator=self._random)
        if name not in self._checkpoint:
            raise ConfigError(f"The checkpoint lacks the weight {name}.")
        stored = self._checkpoint[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise ConfigError(f"{name} has the shape {stored.get_shape()}, but config.json implies {list(shape)}.")
        if stored.get_dtype() not in ("BF16", "F16", "F32", "F64"):
            raise ConfigError(f"{name} is stored as {stored.get_dtype()}; vattn loads unquantised weights.")
        return out.copy_(stored[(slice(None),) * dim + (slice(part.start, part.stop),)]) if part else out


@contextlib.contextmanager
def open_weights(model: ModelConfig, load_format: str, dtype: torch.dtype, arena: Arena | None) -> Iterator[Weights]:
    if load_format == "dummy":
        yield Weights(None, dtype, arena)
        return
    with contextlib.ExitStack() as files:
        checkpoint: dict[str, Any] = {}
        for path in weight_files(model.name, model.revision):
            try:
                file = files.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"Cannot read {path} ({error}); is it downloaded whole?") from error
            checkpoint |= dict.fromkeys(file.keys(), file)
        yield Weights(checkpoint, dtype, arena)
