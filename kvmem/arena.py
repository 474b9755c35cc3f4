"""Tensors whose memory can be released and allocated again at the same addresses, so that CUDA graphs stay valid."""

import contextlib
import math
import time
from collections.abc import Sequence

import torch

from vattn.kvmem.backends.base import Backend, Claim
from vattn.kvmem.errors import OutOfMemoryError
from vattn.kvmem.geometry import round_up

PAGE = 32 << 20
ALIGNMENT = 1024
# How long to retry when the device is full. Another engine on it releases its idle pages when it sees memory run low.
RETRY_SECONDS = 2.0


class Arena:
    """A bump allocator for the weights. After `clear`, the same calls to `empty` give the same addresses."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._bytes = backend.reserve(round_up(backend.memory()[1], PAGE))
        self._handles: list[int] = []
        self._used = 0

    @property
    def size(self) -> int:
        return len(self._handles) * PAGE

    @property
    def contents(self) -> torch.Tensor:
        """The bytes of all its tensors."""
        return self._bytes[: self._used]

    @property
    def pages(self) -> torch.Tensor:
        """All the bytes that have memory behind them."""
        return self._bytes[: self.size]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        start = round_up(self._used, ALIGNMENT)
        end = start + math.prod(shape) * dtype.itemsize
        if end > len(self._bytes):
            raise OutOfMemoryError(f"{end} bytes are more than {self._backend.device} has.")
        while self.size < end:
            self._add_page()
        self._used = end
        return self._bytes[start:end].view(dtype).view(shape)

    def adopt(self, claim: Claim) -> None:
        """Maps the pages of an earlier process's arena, so the same calls to `empty` find the same values."""
        while (handle := claim(address := self._bytes.data_ptr() + self.size, PAGE)) is not None:
            self._backend.map(address, PAGE, handle)
            self._handles.append(handle)

    def make_room(self, size: int) -> None:
        """Tries to get `size` bytes of the device free. It takes them briefly, so that other engines release pages."""
        if self._backend.memory()[0] < size:
            pages = len(self._handles)
            with contextlib.suppress(OutOfMemoryError):
                for _ in range(min(size, len(self._bytes) - self.size) // PAGE):
                    self._add_page()
            self._drop_pages(pages)

    def clear(self) -> None:
        """Releases the memory. Until it is allocated again, touching any of the tensors faults."""
        self.unmap()
        self._used = 0

    def unmap(self) -> None:
        """Releases the memory too, but keeps the tensors' addresses for `remap`."""
        self._backend.mark().synchronize()
        self._drop_pages(0)

    def remap(self) -> None:
        """Puts memory behind all the tensors again. Their values are undefined."""
        while self.size < self._used:
            self._add_page()

    def _drop_pages(self, kept: int) -> None:
        while len(self._handles) > kept:
            self._backend.unmap(self._bytes.data_ptr() + self.size - PAGE, PAGE)
            self._backend.release(self._handles.pop(), PAGE)

    def _add_page(self) -> None:
        deadline = time.monotonic() + RETRY_SECONDS
        while True:
            try:
                handle = self._backend.create(PAGE)
                break
            except OutOfMemoryError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        try:
            self._backend.map(self._bytes.data_ptr() + self.size, PAGE, handle)
        except BaseException:
            self._backend.release(handle, PAGE)
            raise
        self._handles.append(handle)
