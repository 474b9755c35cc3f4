"""Copies small arrays to and from the device, without waiting for it.

The arrays of one upload are packed into one pinned buffer, so that they cost one copy. Integers arrive as int32, and
floats as float32.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Ints = npt.NDArray[np.integer[Any]]
# The type parameter of a named tuple of inputs: it holds numpy arrays on the host, and tensors on the device.
Array = TypeVar("Array", Ints, Tensor)
Nested = tuple[object, ...]  # a tuple, named or not, of arrays, None and other such tuples
INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def padded(table: Ints, rows: int, filler: int = 0) -> Ints:
    if len(table) == rows:
        return table.astype(np.int32, "C")
    out = np.full((rows, *table.shape[1:]), filler, np.int32)
    out[: len(table)] = table
    return out


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    return unpack(pack(arrays, device).to(device, non_blocking=True), arrays)


def upload_nested(device: torch.device, nested: Nested) -> Any:
    """The same tuples with a tensor for each array. Python cannot spell that type, so annotate the result."""
    return with_tensors(nested, iter(upload(device, *arrays_of(nested))))


def download(tensor: Tensor) -> Tensor:
    """A host copy, which may be read once the device has got this far."""
    return tensor.to("cpu", non_blocking=True)


def arrays_of(nested: Nested) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    for each in nested:
        if isinstance(each, np.ndarray):
            arrays.append(each)
        elif isinstance(each, tuple):
            arrays += arrays_of(each)
    return arrays


def structure_of(nested: Nested) -> Nested:
    """The same tuples with each array's shape in its place. Inputs that are equal in this can share a CUDA graph."""
    return tuple([structure_of(each) if isinstance(each, tuple) else getattr(each, "shape", None) for each in nested])


def with_tensors(nested: Nested, tensors: Iterator[Tensor]) -> Any:
    """The same tuples with the next of `tensors` in each array's place."""
    items = [
        with_tensors(each, tensors) if isinstance(each, tuple) else None if each is None else next(tensors)
        for each in nested
    ]
    return tuple.__new__(type(nested), items)


def pack(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    packed = _host_buffer(sum(map(_aligned_size, arrays)), device)
    for place, array in zip(_places(packed.numpy(), arrays), arrays, strict=True):
        place[...] = array
    return packed


class Packer:
    """`pack` for arrays that have the same shapes and kinds every time. It works out their places only once."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        self._words, self._device = np.zeros(sum(map(_aligned_size, arrays)), np.int32), device
        self._places = _places(self._words, arrays)

    def __call__(self, arrays: Sequence[np.ndarray]) -> Tensor:
        for place, array in zip(self._places, arrays, strict=True):
            place[...] = array
        packed = _host_buffer(len(self._words), self._device)  # The last call's may not have been copied yet.
        packed.numpy()[:] = self._words
        return packed


def unpack(packed: Tensor, arrays: Sequence[np.ndarray]) -> list[Tensor]:
    """Views of what `pack` made of these arrays."""
    return _places(packed, arrays)


def _host_buffer(words: int, device: torch.device) -> Tensor:
    """Torch does not hand out pinned memory again before the copies from it have run."""
    return torch.empty(words, dtype=torch.int32, pin_memory=device.type == "cuda")


def _places(words: Array, arrays: Sequence[np.ndarray]) -> list[Any]:
    """For each array, the view of `words` that it is packed into."""
    float32: Any = torch.float32 if isinstance(words, Tensor) else np.float32
    places, offset = [], 0
    for array in arrays:
        place = words[offset : offset + array.size].reshape(array.shape)
        places.append(place.view(float32) if array.dtype.kind == "f" else place)
        offset += _aligned_size(array)
    return places


def _aligned_size(array: np.ndarray) -> int:
    return -(-array.size // 4) * 4  # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes
