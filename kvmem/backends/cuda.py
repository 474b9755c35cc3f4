"""Virtual memory on an NVIDIA GPU, through the CUDA driver's cuMem* calls."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vattn.csrc import shared_library
from vattn.kvmem.backends.base import Mark
from vattn.kvmem.errors import MappingError, OutOfMemoryError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise ImportError("Running on a GPU needs cuda-python: install vattn with its [cuda] extra.") from error

FILE_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


@functools.cache  # torch keeps a bare pointer to it, so it must outlive every tensor
def _allocator() -> Any:
    path = str(shared_library("allocator"))
    return torch.cuda.memory.CUDAPluggableAllocator(path, "vattn_reserve", "vattn_unreserve").allocator()


def _checked(call: Any, *arguments: Any) -> Any:
    status, *values = call(*arguments)
    if int(status):
        kind = OutOfMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else MappingError
        raise kind(f"{call.__name__} failed: {status.name}")
    return values[0] if values else None


@dataclass(frozen=True)
class _CudaMark:
    event: torch.cuda.Event
    bind_thread: Callable[[], None]

    def synchronize(self) -> None:
        self.bind_thread()
        self.event.synchronize()

    def elapsed_time(self, later: Mark, /) -> float:
        assert isinstance(later, _CudaMark)
        self.bind_thread()
        return float(self.event.elapsed_time(later.event))


class CudaBackend:
    address_bytes = 32 << 40  # the CUDA driver gives a process about 100 TiB
    max_mappings = 2**62

    def __init__(self, device: torch.device, exports: bool = False) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        with torch.cuda.device(index):
            torch.cuda.synchronize()  # creates the context
            self._context = _checked(cu.cuCtxGetCurrent)
        self._thread = threading.local()
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        if exports:
            self._properties.requestedHandleTypes = FILE_DESCRIPTOR
        self._access = cu.CUmemAccessDesc()
        self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for description in (self._properties, self._access):
            description.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            description.location.id = index
        minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granularity = int(self._call(cu.cuMemGetAllocationGranularity, self._properties, minimum))

    def _bind_thread(self) -> None:
        """Give the calling thread this GPU's context, if it has none.

        On such a thread a CUDA driver call would fail, and a runtime call would create a context on GPU 0.
        """
        if not hasattr(self._thread, "has_context"):
            if not int(_checked(cu.cuCtxGetCurrent)):
                _checked(cu.cuCtxSetCurrent, self._context)
            self._thread.has_context = True

    def _call(self, call: Any, *arguments: Any) -> Any:
        self._bind_thread()
        return _checked(call, *arguments)

    def memory(self) -> tuple[int, int]:
        self._bind_thread()
        return torch.cuda.mem_get_info(self.device)

    def reserve(self, size: int) -> torch.Tensor:
        # A pool of its own, so that torch never hands the block to a tensor that expects memory behind it.
        # Torch counts the addresses as allocated, and frees them at the first empty_cache() after the tensor goes.
        with torch.cuda.device(self.device), torch.cuda.use_mem_pool(torch.cuda.MemPool(_allocator())):
            try:
                return torch.empty(size, dtype=torch.uint8, device=self.device)
            except torch.OutOfMemoryError as error:
                raise MappingError(f"Could not reserve {size >> 30} GiB of addresses on {self.device}.") from error

    def create(self, size: int) -> int:
        return int(self._call(cu.cuMemCreate, size, self._properties, 0))

    def release(self, handle: int, size: int) -> None:
        self._call(cu.cuMemRelease, handle)

    @property
    def identity(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    def export_page(self, handle: int) -> int:
        return int(self._call(cu.cuMemExportToShareableHandle, handle, FILE_DESCRIPTOR, 0))

    def import_page(self, file: int) -> int:
        return int(self._call(cu.cuMemImportFromShareableHandle, file, FILE_DESCRIPTOR))

    def map(self, address: int, size: int, handle: int) -> None:
        self._call(cu.cuMemMap, address, size, 0, handle, 0)
        try:
            _checked(cu.cuMemSetAccess, address, size, [self._access], 1)
        except MappingError:
            self.unmap(address, size)
            raise

    def unmap(self, address: int, size: int) -> None:
        self._call(cu.cuMemUnmap, address, size)

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return _CudaMark(event, self._bind_thread)

    def close(self) -> None:
        torch.cuda.empty_cache()
