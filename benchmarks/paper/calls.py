"""The latency of each virtual memory call, by page size."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any

import typer

from benchmarks.paper.options import Device, open_named_device, parse_size_setting
from vattn import ConfigError
from vattn.bench import results
from vattn.bench.recording import recording
from vattn.cli.options import Label, Output
from vattn.kvmem.backends.base import Backend
from vattn.kvmem.backends.devices import open_backend

SIZES = {"cuda": ("2MiB", "8MiB", "32MiB", "128MiB"), "cpu": ("64KiB", "256KiB", "2MiB", "8MiB")}


def time_calls(backend: Backend, page: int, count: int) -> dict[str, list[float]]:
    """The seconds of each call, by its name. `count` pages are created, then all are mapped, and so on."""
    seconds = defaultdict(list)

    def timed(call: Callable[..., Any], *arguments: int) -> Any:
        start = time.perf_counter()
        result = call(*arguments)
        seconds[call.__name__].append(time.perf_counter() - start)
        return result

    reserved = backend.reserve(count * page)
    addresses = range(reserved.data_ptr(), reserved.data_ptr() + count * page, page)
    handles = [timed(backend.create, page) for _ in addresses]
    for address, handle in zip(addresses, handles, strict=True):
        timed(backend.map, address, page, handle)
    for address in addresses:
        timed(backend.unmap, address, page)
    for handle in handles:
        timed(backend.release, handle, page)
    return seconds


def calls(
    page_size: Annotated[list[str] | None, typer.Option(help="May be given several times.")] = None,
    count: Annotated[int, typer.Option(min=1, help="Pages of each size.")] = 64,
    device: Device = "auto",
    output: Output = None,
    label: Label = None,
) -> None:
    """Time each virtual memory call, by page size. On a GPU, map is cuMemMap and cuMemSetAccess."""
    with contextlib.closing(open_backend(where := open_named_device(device))) as backend:
        pages = [parse_size_setting(size, "page_size") for size in page_size or SIZES[where.type]]
        if any(page % backend.granularity for page in pages):
            raise ConfigError(f"--page-size must be a multiple of {backend.granularity} bytes on {where}.")
        if max(pages) * count > backend.memory()[0]:
            raise ConfigError(f"{where} has no room for {count} pages of {max(pages)} bytes. Lower --count.")
        with recording(output, label or results.hardware(str(where))) as record:
            time_calls(backend, pages[0], 2)
            for page in pages:
                for call, seconds in time_calls(backend, page, count).items():
                    figures = {"median_seconds": statistics.median(seconds), "max_seconds": max(seconds)}
                    figures = {name: round(value, 8) for name, value in figures.items()}
                    record({"kind": "call", "call": call, "page_bytes": page, **figures})
