"""The physical pages that one device holds for a cache."""

import time

from vattn.kvmem.backends.base import Backend
from vattn.kvmem.errors import OutOfMemoryError
from vattn.kvmem.geometry import PAGE_SIZES, PAGES_PER_LARGE

MARGIN = 256 << 20  # the pool leaves this much of the device free, for page tables and for exchanging page sizes
LOW_WATER = 4 * MARGIN  # with less free than this, idle pages should be released before another process runs out
# How long to wait for another process to release memory that it took during an exchange. A step's timeout is longer.
EXCHANGE_TIMEOUT_SECONDS = 30.0
POLL_SECONDS = 0.04


class LowMemoryMonitor:
    """Tells whether the device is low on memory. While it is not, the device is asked only every POLL_SECONDS."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._low, self._next_reading = backend, False, 0.0

    def is_low(self) -> bool:
        if self._low or time.monotonic() > self._next_reading:
            self._low, self._next_reading = self._backend.memory()[0] < LOW_WATER, time.monotonic() + POLL_SECONDS
        return self._low


class Pool:
    """Holds `size` bytes as pages of four sizes, and exchanges free pages of one size for another on demand.

    An argument named `page` is a page's size in bytes.
    """

    def __init__(self, backend: Backend, page_bytes: int) -> None:
        self._backend = backend
        self._small, self._large = page_bytes, PAGES_PER_LARGE * page_bytes
        self._free: dict[int, list[int]] = {pages * page_bytes: [] for pages in PAGE_SIZES}
        self.size = 0

    def resize(self, size: int) -> None:
        """Grows or shrinks to `size` bytes, or as near to that as the device and the free pages allow.

        It never shrinks below `size` on the way: the ledger relies on those bytes, and they might not come back.
        """
        for page in self._free:
            while self._free[page] and self.size - page >= size:
                self._release(page)
        if self.size < size:
            size = min(size, self.size + self._backend.memory()[0] - MARGIN)
            for page in (self._large, self._small):
                while self.size + page <= size and self._try_create(page):
                    pass

    def take(self, page: int) -> int:
        """The handle of a free page of that size."""
        if not self._free[page]:
            self._exchange_for(page)
        return self._free[page].pop()

    def adopt(self, page: int) -> None:
        """Counts a page that came from elsewhere, as one that has been taken."""
        self.size += page

    def give(self, handle: int, page: int) -> None:
        self._free[page].append(handle)

    def _exchange_for(self, page: int) -> None:
        """Gets a free page of this size in exchange for the smallest larger one, or else for several smaller ones.

        The new pages are created before the old ones are released, so that another process has no chance to take the
        memory in between. Only if the device is full must the old ones go first.
        """
        size, free_counts = self.size, {other: len(handles) for other, handles in self._free.items() if handles}
        if sum(other * count for other, count in free_counts.items()) < page:
            raise OutOfMemoryError(f"A page of {page} bytes was to be mapped, but the pool holds none.")
        to_release = [other for other in free_counts if other > page][-1:]
        for other, count in free_counts.items():
            to_release += [other] * min(count, max(page - sum(to_release), 0) // other)
        self._fill(size + sum(to_release), page)
        for other in to_release:
            self._release(other)
        deadline = time.monotonic() + EXCHANGE_TIMEOUT_SECONDS
        while not self._fill(size, page):
            if time.monotonic() > deadline:
                raise OutOfMemoryError("Another process took device memory that the KV cache was holding.")
            time.sleep(0.01)

    def _fill(self, size: int, page: int) -> bool:
        """Grows to `size`, with at least one page of `page` bytes. False if the device is full first."""
        while self.size < size:
            next_page = self._large if self._free[page] and (size - self.size) % self._large == 0 else page
            if not self._try_create(next_page):
                return False
        return True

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
