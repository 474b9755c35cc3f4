"""The levels that soak.py checks for leaks: a process's memory, mappings, threads and open files.

A worker's process reports its own levels over a socket.
"""

import contextlib
import ctypes
import functools
import gc
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import psutil
import torch

from vattn.kvmem.backends.devices import open_backend
from vattn.kvmem.backends.host import ExportingHostBackend
from vattn.workers.attention import AttentionBackend
from vattn.workers.attention.choice import choose_backend

SOCKET, DEVICE = "VATTN_LEVELS_SOCKET", "VATTN_LEVELS_DEVICE"
PAGE_FILE = re.compile("vattn-(?:kv|page)")  # one file for the pool, or with kept memory, one for each page
GRPC_POOL_THREAD = "event_engine"  # They are also counted apart, so that a report says whose threads have risen.


def heap_bytes(process: psutil.Process) -> int:
    """Resident memory, less the libraries' files and the cache's pages."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _threads_named(name: str) -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
            count += (task / "comm").read_text().strip() == name
    return count


def own_levels() -> dict[str, int]:
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc keeps freed memory until it is trimmed.
        ctypes.CDLL(None).malloc_trim(0)
    process, ranges = psutil.Process(), Path("/proc/self/maps").read_text().splitlines()
    files = [time.sleep(0.01) or process.num_fds() for _ in range(3)]  # Another thread may have /proc open.
    return {
        "heap_bytes": heap_bytes(process),
        "address_ranges": len(ranges),
        "threads": process.num_threads(),
        "grpc_pool_threads": _threads_named(GRPC_POOL_THREAD),
        "files": min(files),
    }


def _cache_levels(device: torch.device) -> dict[str, int]:
    """The cache's memory as torch or Linux counts it. CUDA's own count includes other processes on the device."""
    if device.type == "cuda":
        return {
            "torch_allocated_bytes": torch.cuda.memory_allocated(device),
            "torch_reserved_bytes": torch.cuda.memory_reserved(device),
            "graphs": sum(type(each) is torch.cuda.CUDAGraph for each in gc.get_objects()),
            "device_free_bytes": torch.cuda.mem_get_info(device)[0],
        }
    size = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            size += link.stat().st_blocks * 512 * bool(PAGE_FILE.search(os.readlink(link)))
    return {"memfd_bytes": size, "memfd_ranges": len(PAGE_FILE.findall(Path("/proc/self/maps").read_text()))}


def reporting_backend() -> AttentionBackend:
    """Passed as `attention_backend`, so that it runs in the worker's process."""
    _start_reporting(device := torch.device(os.environ[DEVICE]))
    return choose_backend("auto", device, torch.bfloat16, 128, sliding=False)


@functools.cache  # A worker makes a back end for each kind of layer.
def _start_reporting(device: torch.device) -> None:
    """Count successful memory calls, and answer the driver's questions."""
    calls, sizes = Counter[str](), Counter[str]()

    def counted(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            result = real(*arguments)
            calls[name] += 1
            sizes[name] += arguments[1 if name == "create" else 2]
            return result

        return call

    with contextlib.closing(open_backend(device)) as backend:
        kinds = {type(backend), ExportingHostBackend}
    methods = [(kind, name, getattr(kind, name)) for kind in kinds for name in ("create", "release", "map", "unmap")]
    for kind, name, real in methods:
        setattr(kind, name, counted(name, real))
    driver = Client(os.environ[SOCKET])

    def answer() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if driver.recv() == "mapped":
                    driver.send(calls["map"])
                    continue
                pages = {"page_bytes": sizes["create"] - sizes["release"], "mappings": calls["map"] - calls["unmap"]}
                driver.send(own_levels() | pages | _cache_levels(device))

    threading.Thread(target=answer, daemon=True).start()
