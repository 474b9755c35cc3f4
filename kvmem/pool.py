"""The physical pages that one device holds for a cache."""

import time

from vattn.kvmem.backend import Backend, OutOfMemoryError
from vattn.kvmem.geometry import LARGE

MARGIN = 256 << 20  # the pool leaves this much of the device free, for page tables and for trading page sizes
LOW_WATER = 4 * MARGIN  # with less free than this, idle pages should go back before a neighbour is refused
TRADE_SECONDS = 5.0
GAUGE_SECONDS = 0.04


class Gauge:
    """Whether the device is short of memory. It asks the device only every so often."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._low, self._next_reading = backend, False, 0.0

    def is_low(self) -> bool:
        if self._low or time.monotonic() > self._next_reading:
            self._low, self._next_reading = self._backend.memory()[0] < LOW_WATER, time.monotonic() + GAUGE_SECONDS
        return self._low


class Pool:
    """Holds `size` bytes as pages of two sizes, and trades one size for the other on demand."""

    def __init__(self, backend: Backend, page_bytes: int) -> None:
        self._backend = backend
        self._small, self._large = page_bytes, LARGE * page_bytes
        self._free: dict[int, list[int]] = {self._small: [], self._large: []}
        self.size = 0

    def resize(self, size: int) -> None:
        """Hold `size` bytes, or as near to that as the device allows.

        It never shrinks below `size` to get nearer: the ledger counts on those bytes, and they might not come back.
        """
        small, large = self._small, self._large
        for page in (large, small):
            while self._free[page] and self.size - page >= size:
                self._release(page)
        if self.size < size:
            size = min(size, self.size + self._backend.memory()[0] - MARGIN)
            for page in (large, small):
                while self.size + page <= size and self._try_create(page):
                    pass

    def take(self, page: int) -> int:
        if not self._free[page]:
            self._trade_for(page)
        return self._free[page].pop()

    def give(self, handle: int, page: int) -> None:
        self._free[page].append(handle)

    def _trade_for(self, page: int) -> None:
        size, other = self.size, self._small + self._large - page
        if len(self._free[other]) * other < page:
            raise OutOfMemoryError(f"A page of {page} bytes was to be mapped, but the pool holds none.")
        while self.size + page > size:
            self._release(other)
        deadline = time.monotonic() + TRADE_SECONDS
        while self.size < size:
            if not self._try_create(page):  # another process took the memory between the two calls
                if time.monotonic() > deadline:
                    raise OutOfMemoryError("Another process took device memory that the KV cache was holding.")
                time.sleep(0.01)

    def _try_create(self, page: int) -> bool:
        try:
            self._free[page].append(self._backend.create(page))
        except OutOfMemoryError:
            return False
        self.size += page
        return True

    def _release(self, page: int) -> None:
        self._backend.release(self._free[page][-1], page)
        self._free[page].pop()
        self.size -= page
