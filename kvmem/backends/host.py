"""Virtual memory on the host's MMU: pages are ranges of one memfd, mapped over reserved addresses."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import sys
import time
import weakref
from pathlib import Path
from typing import Any

import psutil
import torch

from vattn.kvmem.errors import MappingError, OutOfMemoryError

PROT_NONE, MAP_FIXED, MAP_NORESERVE, MFD_CLOEXEC = 0, 0x10, 0x4000, 0x01
PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
UNBACKED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
BACKED, READ_WRITE = mmap.MAP_SHARED | MAP_FIXED | mmap.MAP_POPULATE, mmap.PROT_READ | mmap.PROT_WRITE
CGROUP = Path("/sys/fs/cgroup")

if sys.platform != "linux":
    raise ImportError("vattn needs Linux: its CPU back end is built on memfd_create and fallocate.")

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.mmap.restype = ctypes.c_ssize_t
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def _call(name: str, *arguments: int | bytes) -> int:
    while (result := getattr(libc, name)(*arguments)) == -1:
        code = ctypes.get_errno()
        if code != errno.EINTR:
            kind = OutOfMemoryError if code in (errno.ENOMEM, errno.ENOSPC, errno.EMFILE) else MappingError
            raise kind(f"{name} failed: {os.strerror(code)}")
    return int(result)


def create_memfd(name: str) -> int:
    """It calls the C library, since some of conda's builds of Python have no `os.memfd_create`."""
    return _call("memfd_create", name.encode(), MFD_CLOEXEC)


class _HostMark:
    """A `Mark` with nothing to wait for, since work on a CPU has finished when its call returns."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: Any, /) -> float:
        return float(later.time - self.time) * 1e3


class HostBackend:
    device = torch.device("cpu")
    granularity = mmap.PAGESIZE
    address_bytes = 2 << 40

    def __init__(self) -> None:
        self.fd = create_memfd("vattn-kv")
        self._close = weakref.finalize(self, os.close, self.fd)
        self._next_offset = 0  # a page's handle is its offset; the file is sparse, so offsets need not be reused
        limit = 65530
        with contextlib.suppress(OSError):
            limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        self.max_mappings = limit // 2  # the rest is for libraries, malloc and the gaps between slots

    def memory(self) -> tuple[int, int]:
        system = psutil.virtual_memory()
        free, total = system.available, system.total
        with contextlib.suppress(OSError, ValueError, KeyError):  # no container, or one without a limit
            limit, used = (int((CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
            counts = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
            reclaimable = int(counts["inactive_file"]) + int(counts["active_file"])
            free, total = min(free, limit - used + reclaimable), min(total, limit)
        return free, total

    def reserve(self, size: int) -> torch.Tensor:
        address = _call("mmap", 0, size, PROT_NONE, UNBACKED, -1, 0)
        buffer = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(buffer, libc.munmap, address, size).atexit = False
        return torch.frombuffer(buffer, dtype=torch.uint8)

    def create(self, size: int) -> int:
        offset = self._next_offset
        _call("fallocate", self.fd, 0, offset, size)
        self._next_offset += size
        return offset

    def release(self, handle: int, size: int) -> None:
        _call("fallocate", self.fd, PUNCH_HOLE, handle, size)

    def map(self, address: int, size: int, handle: int) -> None:
        _call("mmap", address, size, READ_WRITE, BACKED, self.fd, handle)

    def unmap(self, address: int, size: int) -> None:
        _call("mmap", address, size, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0)

    def mark(self) -> _HostMark:
        return _HostMark()

    def close(self) -> None:
        self._close()


class ExportingHostBackend(HostBackend):
    """Each page is a memfd of its own, whose descriptor is its handle. So it is exported alone, as on a GPU."""

    identity = "cpu"

    def create(self, size: int) -> int:
        file = create_memfd("vattn-page")
        try:
            _call("fallocate", file, 0, 0, size)
        except MappingError:
            os.close(file)
            raise
        return file

    def release(self, handle: int, size: int) -> None:
        os.close(handle)

    def map(self, address: int, size: int, handle: int) -> None:
        _call("mmap", address, size, READ_WRITE, BACKED, handle, 0)

    def export_page(self, handle: int) -> int:
        return _call("fcntl", handle, fcntl.F_DUPFD_CLOEXEC, 0)

    def import_page(self, file: int) -> int:
        return self.export_page(file)
