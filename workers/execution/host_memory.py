"""Large buffers in host memory, which a GPU copies to and from at the full speed of its bus."""

import contextlib

import torch


class HostBuffer:
    """For a GPU it is pinned. Torch's own pinned memory is rounded up to a power of two, and never given back."""

    def __init__(self, size: int, device: torch.device) -> None:
        """Raises RuntimeError if the host has no room."""
        self.bytes, self._device = torch.empty(size, dtype=torch.uint8), device
        if device.type != "cuda":
            return
        if int(status := torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), size, 0)):
            with contextlib.suppress(RuntimeError):  # CUDA reports the same error once more, at the next launch.
                torch.zeros(1, device=device)
            torch.cuda.check_error(status)

    def close(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr())
