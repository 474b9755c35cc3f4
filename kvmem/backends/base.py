"""The virtual memory calls of a device. `cuda` and `host` implement them."""

from typing import Protocol

import torch


class Mark(Protocol):
    """A point in the device's queue of work. `torch.cuda.Event` is one."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: "Mark", /) -> float:
        """In milliseconds."""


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
