"""Large buffers in host memory, which a GPU copies to and from at the full speed of its bus."""

import contextlib
import mmap

import torch

from vattn.kvmem.serial import SerialThread

THREADS = 8


class HostBuffer:
    """For a GPU it is pinned. Torch's own pinned memory is rounded up to a power of two, and never given back."""

    def __init__(self, size: int, device: torch.device) -> None:
        """Raises RuntimeError if the host has no room."""
        self._device = device
        if device.type != "cuda":
            self.bytes = torch.empty(size, dtype=torch.uint8)
            return
        self.bytes = _populated(size)
        if int(status := torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), size, 0)):
            with contextlib.suppress(RuntimeError):  # CUDA reports the same error once more, at the next launch.
                torch.zeros(1, device=device)
            torch.cuda.check_error(status)

    def close(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr())


def _populated(size: int) -> torch.Tensor:
    """Memory whose pages exist already, as huge ones if the host allows. CUDA would fault them in one by one."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise RuntimeError(f"The host could not allocate {size} bytes: {error}") from error
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    tensor, threads = torch.frombuffer(memory, dtype=torch.uint8), [SerialThread("vattn-pin") for _ in range(THREADS)]
    for thread, part in zip(threads, tensor.chunk(THREADS), strict=False):
        thread.submit(part.numpy()[:: mmap.PAGESIZE].fill, 0)
    for thread in threads:
        thread.stop()
    return tensor
