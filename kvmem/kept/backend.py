"""A back end whose pages outlive its process, and which can take over those of its predecessor."""

import os
import threading
import zlib

import torch

from vattn.kvmem.backends.base import ExportingBackend, Mark
from vattn.kvmem.errors import MappingError
from vattn.kvmem.kept.journal import DEVICE, LABEL, Journal, Page, Place
from vattn.kvmem.kept.keeper import KeeperAddress, KeeperClient

JOURNAL_KEY = -2  # A page's key is its handle.


class KeptBackend:
    """A successor must make the same reservations in the same order. It then `claim`s the pages that it wants.

    `label` is a number that the owner can leave for its successor, such as whether its weights are whole.
    """

    def __init__(self, backend: ExportingBackend, keeper: KeeperAddress) -> None:
        self.device, self.granularity = backend.device, backend.granularity
        self.address_bytes, self.max_mappings = backend.address_bytes, backend.max_mappings
        self._backend, self._keeper, self._lock = backend, KeeperClient(keeper), threading.Lock()
        self._reservations: list[range] = []
        self._files = self._keeper.inherited  # of the predecessor's pages that have not been claimed, by key
        self._claimed: dict[int, int] = {}  # the handles of those that have
        self._journal, identity = Journal(), zlib.crc32(backend.identity.encode())
        self._journal.header[DEVICE] = identity
        self._keeper.add(JOURNAL_KEY, self._journal.file)
        self._inherited: dict[Place, Page] = {}
        self.inherited_label = 0  # 0 if there is nothing to inherit
        if JOURNAL_KEY in self._files:
            old = Journal(self._files.pop(JOURNAL_KEY))
            pages = old.read()
            if old.header[DEVICE] == identity and all(page.key in self._files for page in pages.values()):
                self._inherited, self.inherited_label = pages, int(old.header[LABEL])
            old.close()
        for key in self._files.keys() - {page.key for page in self._inherited.values()}:
            os.close(self._files.pop(key))

    def set_label(self, label: int) -> None:
        self._journal.header[LABEL] = label

    def claim(self, address: int, size: int) -> int | None:
        """The handle of the page that the predecessor had mapped there, if it had one of that size."""
        page = self._inherited.get(self._place_of(address))
        if not page or page.size != size:
            return None
        if page.key not in self._claimed:
            self._claimed[page.key] = handle = self._backend.import_page(self._files[page.key])
            self._keeper.add(handle, file := self._files.pop(page.key))
            os.close(file)
        return self._claimed[page.key]

    def drop_unclaimed(self) -> None:
        self._inherited, self._claimed = {}, {}
        while self._files:
            os.close(self._files.popitem()[1])

    def sync(self) -> None:
        """Wait until the memory of the released pages is free."""
        with self._lock:
            self._keeper.sync()

    def memory(self) -> tuple[int, int]:
        return self._backend.memory()

    def reserve(self, size: int) -> torch.Tensor:
        addresses = self._backend.reserve(size)
        self._reservations.append(range(addresses.data_ptr(), addresses.data_ptr() + size))
        return addresses

    def create(self, size: int) -> int:
        handle = self._backend.create(size)
        try:
            file = self._backend.export_page(handle)
        except MappingError:
            self._backend.release(handle, size)
            raise
        self._keeper.add(handle, file)
        os.close(file)
        return handle

    def release(self, handle: int, size: int) -> None:
        self._backend.release(handle, size)
        self._keeper.remove(handle)

    def map(self, address: int, size: int, handle: int) -> None:
        self._backend.map(address, size, handle)
        with self._lock:
            self._journal.add(address, self._place_of(address), Page(handle, size))

    def unmap(self, address: int, size: int) -> None:
        self._backend.unmap(address, size)
        with self._lock:
            self._journal.remove(address)

    def mark(self) -> Mark:
        return self._backend.mark()

    def close(self) -> None:
        self.drop_unclaimed()
        self._keeper.close()
        self._journal.close()
        self._backend.close()

    def _place_of(self, address: int) -> Place:
        return next(Place(nth, address - each.start) for nth, each in enumerate(self._reservations) if address in each)
