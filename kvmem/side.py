"""Memory that is not cache but comes from the cache's pool, such as a LoRA adapter's. It lies in *side slots*."""

from itertools import pairwise

from vattn.kvmem.geometry import PAGES_PER_LARGE, round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.plan import Map, Unmap


class SideSlots:
    """To the ledger their pages are taken ones, which it never evicts. Use it before the coming step's `commit`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._group = ledger, len(ledger.geometry.groups)
        self._pages: list[list[Map]] = [[] for _ in range(ledger.geometry.side_slots)]
        self.mapped_bytes = 0

    @property
    def is_full(self) -> bool:
        return all(self._pages)

    def take(self, size: int) -> int | None:
        """A slot whose first `size` bytes the coming step finds mapped, or None if there is no room now."""
        small = self._ledger.geometry.page_bytes
        large, size, slot = PAGES_PER_LARGE * small, round_up(size, small), self._pages.index([])
        ends = [*range(0, size - size % large, large), *range(size - size % large, size + 1, small)]
        if not self._ledger.make_room(size, len(ends) - 1):
            return None
        self._pages[slot] = pages = [Map(self._group, slot, *span) for span in pairwise(ends)]
        self._ledger.table.plan.now += pages
        self._count(size, len(pages))
        return slot

    def free(self, slot: int) -> None:
        """The coming step must not use it."""
        plan, pages, self._pages[slot] = self._ledger.table.plan, self._pages[slot], []
        plan.now += [Unmap(self._group, slot, page.start, plan.step - 1) for page in pages]
        self._count(-pages[-1].end, -len(pages))

    def _count(self, size: int, mappings: int) -> None:
        table = self._ledger.table
        self.mapped_bytes += size
        table.mapped_bytes += size
        table.taken_bytes += size
        table.mappings += mappings
