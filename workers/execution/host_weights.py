"""The copy of the weights that a worker keeps in host memory, to sleep at level 1."""

import psutil

from vattn.kvmem.arena import Arena
from vattn.kvmem.errors import OutOfMemoryError
from vattn.kvmem.sizes import format_size
from vattn.workers.execution.host_memory import HostBuffer


class HostWeights:
    """It outlasts the sleep, since pinning takes many times as long as copying. A later sleep may then copy nothing."""

    def __init__(self, arena: Arena) -> None:
        self._arena, size = arena, arena.contents.nbytes
        # Pinning more than there is would not fail, but have the kernel end some process.
        if size > (free := psutil.virtual_memory().available):
            raise OutOfMemoryError(f"They take {format_size(size)}, and {format_size(free)} are free.")
        self._buffer = HostBuffer(size, arena.contents.device)
        self.is_stale = True  # the device has weights that this lacks
        self._is_on_device = True

    def leave_device(self) -> None:
        if self.is_stale:
            self._buffer.bytes.copy_(self._arena.contents)
        self.is_stale = self._is_on_device = False
        self._arena.unmap()

    def return_to_device(self) -> None:
        if not self._is_on_device:
            self._arena.remap()
            self._arena.contents.copy_(self._buffer.bytes)
            self._is_on_device = True

    def close(self) -> None:
        self._buffer.close()
