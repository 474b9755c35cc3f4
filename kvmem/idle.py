"""The slots that no request has taken, in the order in which they are reused and evicted."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, takewhile
from operator import attrgetter

from vattn.kvmem.pages import Page, PageTable, Slot


class IdleSlots:
    """Each idle slot is on one of three lists, which have the least recently used first. They are dicts, for speed.

    A *spare* page is one that lies wholly past a slot's cached tokens, so evicting it loses nothing.
    """

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self.unmapped: dict[Slot, None] = {}  # slots with no pages
        self.premapped: dict[Slot, None] = {}  # slots with pages, but no cached tokens
        self.cached: dict[Slot, None] = {}  # slots with cached tokens
        self._with_spare_pages: dict[Slot, None] = {}  # those of `cached` that have spare pages
        self.snapshots: dict[Slot, int] = {}  # those of `cached` that `Ledger.snapshot` made, and in which step
        self.pinned: dict[Slot, int] = {}  # a slot's tokens that must stay, since the coming step uses them
        self.truncated_req_ids: set[int] = set()
        self._evicted_rank = 0.0  # the highest of any slot that has lost its tokens
        for slot in table.slots:
            self.update(slot)

    def update(self, slot: Slot) -> None:
        """Puts a slot on the list for its state. If it is there already, it keeps its place."""
        if slot in self.cached and not (slot.cached or slot.taken):
            self._evicted_rank = max(self._evicted_rank, slot.rank)
        target = self.cached if slot.cached else self.premapped if any(slot.pages) else self.unmapped
        for idle in (self.unmapped, self.premapped, self.cached):
            if idle is target and not slot.taken:
                idle[slot] = None
            else:
                idle.pop(slot, None)
        if slot not in self.cached:
            self.snapshots.pop(slot, None)
        if slot in self.cached and any(self._pages_past(slot, slot.cached)):
            self._with_spare_pages[slot] = None
        else:
            self._with_spare_pages.pop(slot, None)

    def rank(self, slot: Slot, worth: float) -> None:
        """Moves a cached slot in the order of eviction, by GreedyDual: it ranks `worth` above the last one evicted.

        So with equal worths the least recently ranked slot goes first, and a slot of half the worth lasts half as long.
        """
        del self.cached[slot]
        slot.rank = self._evicted_rank + worth
        order = (*self.cached, slot) if worth else (slot, *self.cached)
        self.cached = dict.fromkeys(sorted(order, key=attrgetter("rank")))

    def first_unpinned(self, *lists: Iterable[Slot]) -> Slot | None:
        return next((slot for slots in lists for slot in slots if slot not in self.pinned), None)

    def forget(self, slot: Slot) -> None:
        slot.cached = 0
        self.truncated_req_ids.add(slot.req_id)
        self.update(slot)

    def clear(self, slot: Slot) -> None:
        for index in range(len(slot.pages)):
            self._table.unmap_from(slot, index, 0)
        self.forget(slot)

    def can_free_without_loss(self, size: int) -> bool:
        """Whether evicting spare pages alone would free `size` bytes."""
        sizes = (page.size for _, page in self._spare_pages() if page.holders == 1)
        return any(total >= size for total in accumulate(sizes, initial=0))

    def eviction_candidates(self, size: int, slots: int) -> Iterator[tuple[Slot, int]]:
        """The cached tokens that freeing `size` bytes and `slots` slots would evict, as (slot, first token lost)."""
        size -= sum(slot.size for slot in self.premapped)
        slots -= len(self.unmapped) + len(self.premapped)
        dropped: Counter[Page] = Counter()  # a shared page is freed only when all its holders have dropped it
        spare = set()
        for slot, page in self._spare_pages():
            if size <= 0:
                break
            spare.add((slot, page))
            dropped[page] += 1
            size -= page.size * (dropped[page] == page.holders)
        for slot in self.cached:
            if size <= 0 and slots <= 0:
                return
            first = 0 if self._table.has_states else slot.cached
            for group, pages in zip(self._table.groups, slot.pages, strict=True):
                for page in takewhile(lambda page: not page.taken_holders, reversed(pages)):
                    if size <= 0 and slots <= 0:
                        break
                    if (slot, page) in spare:
                        continue
                    first = min(first, group.tokens_in(page.start))
                    dropped[page] += 1
                    size -= page.size * (dropped[page] == page.holders)
            slots -= 1
            yield slot, first

    def evict(self, size: int, mappings: int) -> bool:
        """Unmaps idle slots from their ends, until at most `size` bytes and `mappings` mappings are left.

        Pages that hold no token go first. Returns whether it got that far.
        """
        table = self._table

        def fits() -> bool:
            return table.mapped_bytes <= size and table.mappings <= mappings

        if fits():
            return True
        touched = []
        mapped, cached = (((slot, 0) for slot in idle) for idle in (self.premapped, self.cached))
        for slot, keep in chain(mapped, self._slots_with_spare_pages(), cached):
            touched.append(slot)
            while not fits() and any(slot.pages):
                position, group = max(
                    (group.tokens_in(pages[-1].start), index)
                    for index, (group, pages) in enumerate(zip(table.groups, slot.pages, strict=True))
                    if pages
                )
                if position < max(keep, self.pinned.get(slot, 0)):
                    break
                table.unmap_last(slot, group)
            if fits():
                break
        for slot in touched:
            self.truncated_req_ids.add(slot.req_id)
            self.update(slot)
        return fits()

    def _slots_with_spare_pages(self) -> Iterator[tuple[Slot, int]]:
        """Slots with spare pages, and their lengths. The running step's are left out: an unmap would wait for it."""
        running = self._table.plan.step - 1
        return (
            (slot, slot.cached)
            for slot in self._with_spare_pages
            if slot.last_step < running and slot not in self.pinned
        )

    def _spare_pages(self) -> Iterator[tuple[Slot, Page]]:
        return ((slot, page) for slot, keep in self._slots_with_spare_pages() for page in self._pages_past(slot, keep))

    def _pages_past(self, slot: Slot, tokens: int) -> Iterator[Page]:
        for group, pages in zip(self._table.groups, slot.pages, strict=True):
            for page in reversed(pages):
                if page.start < group.bytes_for(tokens):
                    break
                yield page
