"""The virtual memory calls of a device. `cuda` and `host` implement them."""

from collections.abc import Callable
from typing import Protocol

import torch


class Mark(Protocol):
    """A point in the device's queue of work. `torch.cuda.Event` is one."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: "Mark", /) -> float:
        """In milliseconds."""


# Gives the handle of a page that an earlier process had mapped at an address, if that had the given size.
Claim = Callable[[int, int], int | None]


class Backend(Protocol):
    """A call that raises a `MappingError` has changed nothing. Any thread may call, one at a time."""

    device: torch.device
    granularity: int  # the smallest page
    address_bytes: int  # how much one cache may reserve
    max_mappings: int

    def memory(self) -> tuple[int, int]:
        """The device's free and total bytes."""

    def reserve(self, size: int) -> torch.Tensor:
        """`size` bytes of addresses, with nothing behind them. They go back when the tensor does."""

    def create(self, size: int) -> int:
        """The handle of a new physical page."""

    def release(self, handle: int, size: int) -> None: ...

    def map(self, address: int, size: int, handle: int) -> None: ...

    def unmap(self, address: int, size: int) -> None:
        """This does not wait for kernels that use the page."""

    def mark(self) -> Mark: ...

    def close(self) -> None: ...


class ExportingBackend(Backend, Protocol):
    """Its pages can be given to another process. A page's memory lasts while any process has a handle or a file."""

    @property
    def identity(self) -> str:
        """Of the device. It is the same in every process."""

    def export_page(self, handle: int) -> int:
        """A new file descriptor for the page."""

    def import_page(self, file: int) -> int:
        """A handle for an exported page. The descriptor stays open."""
