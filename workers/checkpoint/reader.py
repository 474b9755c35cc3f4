"""Reads parts of tensors from a checkpoint's safetensors files."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vattn.workers.checkpoint.parameter import Source
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import weight_files
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.weights.names import standard_name

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")  # as safetensors names them


class _Entry(NamedTuple):
    file: safe_open
    stored_name: str


class Checkpoint:
    """The stored tensors, by their standard names. It notes which of them have been read."""

    def __init__(self, files: Sequence[safe_open]) -> None:
        entries = [_Entry(file, name) for file in files for name in file.keys()]  # noqa: SIM118 (it is no dict)
        entries.sort(key=lambda entry: entry.stored_name == standard_name(entry.stored_name))
        # Of two tensors with one standard name, that which is stored under it wins, and then that of the later file.
        self._entries = {standard_name(entry.stored_name): entry for entry in entries}
        self._unread = set(entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def dtype(self, name: str) -> str:
        """As safetensors names it."""
        file, stored_name = self._entry(name)
        return str(file.get_slice(stored_name).get_dtype())

    def shape(self, name: str) -> list[int]:
        file, stored_name = self._entry(name)
        return list(file.get_slice(stored_name).get_shape())

    def check_shape(self, source: Source) -> None:
        file, stored_name = self._entry(source.name)
        if (shape := file.get_slice(stored_name).get_shape()) != (implied := list(source.stored_shape)):
            raise ConfigError(f"{stored_name} has the shape {shape}, but config.json implies {implied}.")

    def read_part(self, source: Source) -> Tensor:
        """This rank's part of a tensor, in host memory and in the stored dtype."""
        file, stored_name = self._entry_to_read(source.name)
        if not source.part:
            return torch.empty(source.local_shape)
        return source.part_of(file.get_slice(stored_name))

    def peek_part(self, source: Source) -> Tensor | None:
        """As `read_part`, but for any thread, and it does not count as read. None if empty, a scalar or packed."""
        is_stored_plainly = source.name in self and self.shape(source.name) == list(source.stored_shape)
        if not (is_stored_plainly and source.shape and source.part):
            return None
        file, stored_name = self._entry(source.name)
        return source.part_of(file.get_slice(stored_name))

    def read_scales(self, name: str) -> Tensor:
        """A whole tensor of quantisation scales, in float32."""
        scales = self.read_whole(name)
        if not (scales.is_floating_point() and scales.numel() and (scales.float() >= 0).all()):
            raise ConfigError(f"{name} must hold floating-point numbers that are not negative.")
        return scales.float()

    def read_checked(self, name: str, dtypes: Sequence[str], shape: Sequence[int | None]) -> Tensor:
        """A whole tensor, as a view of its file. None in `shape` stands for any size."""
        if (dtype := self.dtype(name)) not in dtypes:
            raise ConfigError(f"{name} is stored as {dtype}, but config.json implies {' or '.join(dtypes)}.")
        tensor = self.read_whole(name)
        if tensor.dim() != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)):
            implied = ", ".join("any" if size is None else str(size) for size in shape)
            raise ConfigError(f"{name} has the shape {list(tensor.shape)}, but config.json implies [{implied}].")
        return tensor

    def excuse_if_zero(self, name: str) -> None:
        """If this tensor exists and holds only zeros, it does not count as unread."""
        if (entry := self._entries.get(name)) and not entry.file.get_tensor(entry.stored_name).any():
            self._unread.discard(entry)

    def are_copies(self, first: str, second: str) -> bool:
        """Whether two unquantised tensors have the same values."""
        if not (self.dtype(first) in FLOAT_DTYPES and self.dtype(second) in FLOAT_DTYPES):
            return False
        return torch.equal(self.read_whole(first), self.read_whole(second))

    def excuse(self, *prefixes: str) -> None:
        """The tensors whose names begin with one of these do not count as unread."""
        # The stem spares most names the comparison with the prefixes of hundreds of experts.
        stem = os.path.commonprefix(prefixes)  # noqa: RUF071 (these are no paths)
        self._unread -= {
            entry for name, entry in self._entries.items() if name.startswith(stem) and name.startswith(prefixes)
        }

    def unread_names(self) -> list[str]:
        """The stored names of the tensors that nothing has read so far."""
        return [entry.stored_name for entry in self._unread]

    def read_whole(self, name: str) -> Tensor:
        file, stored_name = self._entry_to_read(name)
        tensor: Tensor = file.get_tensor(stored_name)
        return tensor

    def _entry_to_read(self, name: str) -> _Entry:
        self._unread.discard(entry := self._entry(name))
        return entry

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise ConfigError(f"The checkpoint lacks the weight {name}.")
        return self._entries[name]


@contextlib.contextmanager
def open_checkpoint(model: ModelConfig) -> Iterator[Checkpoint]:
    with contextlib.ExitStack() as stack:
        files = []
        for path in weight_files(model.name, model.revision):
            try:
                files.append(stack.enter_context(safe_open(path, framework="pt")))
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"Cannot read {path} ({error}); is it downloaded whole?") from error
        yield Checkpoint(files)
