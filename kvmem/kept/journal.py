"""A table of a process's mappings, in shared memory. It is right whenever the process is killed."""

import mmap
import os
from typing import NamedTuple

import numpy as np

from vattn.kvmem.backends.host import create_memfd

MAX_ROWS = 1 << 22  # The file is sparse, so only the rows in use take memory.
COLUMNS = 4
# Row 0 is the header: how many rows have ever been used, the device's identity, and the owner's label.
USED, DEVICE, LABEL = range(3)


class Place(NamedTuple):
    """An address, in terms that hold in another process too."""

    reservation: int  # counted in the order in which they were made
    offset: int


class Page(NamedTuple):
    key: int  # of its descriptor at the keeper
    size: int


class Journal:
    def __init__(self, file: int | None = None) -> None:
        """A new one, or the one in `file`, which it then owns."""
        self.file = create_memfd("vattn-journal") if file is None else file
        os.ftruncate(self.file, MAX_ROWS * COLUMNS * 8)
        self._table = np.frombuffer(mmap.mmap(self.file, 0), np.int64).reshape(MAX_ROWS, COLUMNS)
        self.header = self._table[0]
        self._rows: dict[int, int] = {}  # by address
        self._free_rows: list[int] = []

    def add(self, address: int, place: Place, page: Page) -> None:
        if not self._free_rows:
            self.header[USED] += 1
            self._free_rows.append(int(self.header[USED]))
        row = self._rows[address] = self._free_rows.pop()
        self._table[row, :3] = *place, page.key
        self._table[row, 3] = page.size  # last, since a row counts once it has a size

    def remove(self, address: int) -> None:
        self._free_rows.append(row := self._rows.pop(address))
        self._table[row, 3] = 0

    def read(self) -> dict[Place, Page]:
        rows = self._table[1 : 1 + self.header[USED]].tolist()
        return {Place(reservation, offset): Page(key, size) for reservation, offset, key, size in rows if size}

    def close(self) -> None:
        os.close(self.file)
        del self._table, self.header
