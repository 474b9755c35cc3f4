"""The ledger's page table: which pages each slot maps, and the mapping calls that bring this about.

A snapshot *borrows* the pages that it shares: it holds them like any slot, but they are mapped only in another slot,
their *lender*. Most snapshots are never read at their own addresses, so they cost no call for those pages. A borrowed
page is mapped when a step needs it there, or just before its lender unmaps it.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby

from vattn.kvmem.geometry import PAGE_SIZES, PAGES_PER_HUGE, Geometry, round_up
from vattn.kvmem.plan import Map, Plan, Unmap

PageRange = tuple[int, int, int]  # a page to be mapped: its group, and its start and end in bytes into the slot


@dataclass(slots=True, eq=False)
class Page:
    """One physical page in each buffer of a group. Every slot that maps it does so at the same offset."""

    start: int
    end: int
    size: int  # in bytes, over all the buffers
    holders: int = 0  # slots that map or borrow it
    taken_holders: int = 0  # those of them that a request has taken


@dataclass(slots=True, eq=False)
class Slot:
    req_id: int
    pages: list[deque[Page]]  # for each group, in order and without gaps
    taken: bool = False
    capacity: int = 0  # in tokens, up to the end of its pages
    cached: int = 0  # while it is idle, the number of tokens whose K and V it still holds
    last_step: int = -1  # the last step that reads or writes it
    rank: float = 0.0  # see `IdleSlots.rank`

    def end(self, group: int) -> int:
        return self.pages[group][-1].end if self.pages[group] else 0

    @property
    def size(self) -> int:
        return sum(page.size for pages in self.pages for page in pages)


@dataclass(slots=True)
class _Loan:
    lender: Slot
    borrowers: dict[Slot, None] = field(default_factory=dict)  # the newest last; never empty


class PageTable:
    """Counts the mapped bytes and the mappings, and writes each change into the plan for the coming step."""

    def __init__(self, geometry: Geometry) -> None:
        self.groups = geometry.groups
        self.page_bytes = geometry.page_bytes
        # With sliding windows, a snapshot copies the page at its prompt's end in each group, so that page is small.
        # A prompt's length may have been rounded up to a tile.
        self._small_tail_tokens = geometry.tile if any(group.window for group in self.groups) else 0
        self.has_states = bool(geometry.state_bytes)
        self.slots = [Slot(req_id, [deque() for _ in self.groups]) for req_id in range(geometry.slots)]
        self.mapped_bytes = 0  # here and below, a shared page counts once
        self.taken_bytes = 0  # those that a taken slot maps
        self.mappings = 0  # borrowed pages count, so that there is always room to map them
        self._loans: dict[Page, _Loan] = {}
        self.start_plan(0)

    def start_plan(self, step: int) -> None:
        self.plan = Plan(step)
        self.operations = self.plan.now  # where new operations go; `Ledger.commit` switches it to `plan.ahead`

    def pages_needed(self, ends: list[int], tokens: int, known_length: int) -> list[PageRange]:
        """The pages that take a slot from `ends` to `tokens`. Large ones are used where `known_length` fills them."""
        spans = []
        for index, (group, end) in enumerate(zip(self.groups, ends, strict=True)):
            filled = round_up(group.bytes_for(max(known_length, group.is_state)), self.page_bytes)
            # A branch must copy the page in which it leaves its source, so a huge page may be at most an eighth of the
            # prompt. A sliding window gets none, because it would keep one mapped long after it had passed most of it.
            huge = filled >= 8 * PAGES_PER_HUGE * self.page_bytes and not group.window
            sizes = [pages * self.page_bytes for pages in PAGE_SIZES if huge or pages < PAGES_PER_HUGE]
            if not group.is_state and self._small_tail_tokens:
                filled = group.bytes_for(known_length - self._small_tail_tokens)
            wanted = group.bytes_for(tokens)
            while end < wanted:
                size = next((size for size in sizes if end + size <= filled), self.page_bytes)
                spans.append((index, end, end + size))
                end += size
        return spans

    def map(self, slot: Slot, span: PageRange) -> None:
        group, start, end = span
        self.attach(slot, group, Page(start, end, (end - start) * self.groups[group].buffers))
        self.operations.append(Map(group, slot.req_id, start, end))

    def alias(self, slot: Slot, group: int, pages: list[Page], source: Slot) -> None:
        """Maps pages of `source` into `slot` too."""
        self.attach(slot, group, *pages)
        for mapped_in, run in groupby(pages, lambda page: self.lender(source, page) or source):
            together = list(run)
            self.operations.append(Map(group, slot.req_id, together[0].start, together[-1].end, mapped_in.req_id))

    def borrow(self, slot: Slot, group: int, pages: list[Page], source: Slot) -> None:
        """Has `slot` hold pages that `source` maps, without a call."""
        self.attach(slot, group, *pages)
        for page in pages:
            if page not in self._loans:
                self._loans[page] = _Loan(source)
            self._loans[page].borrowers[slot] = None

    def lender(self, slot: Slot, page: Page) -> Slot | None:
        """Where the page is mapped, if the slot only borrows it."""
        loan = self._loans.get(page)
        return loan.lender if loan and slot in loan.borrowers else None

    def map_borrowed(self, slot: Slot, group: int, start: int, end: int) -> None:
        """Maps the pages that the slot borrows for any of the bytes [start, end)."""
        for page in slot.pages[group] if self._loans else ():
            if start < page.end and page.start < end and (lender := self.lender(slot, page)):
                self.operations.append(Map(group, slot.req_id, page.start, page.end, lender.req_id))
                self._end_borrowing(slot, page)

    def unmap_last(self, slot: Slot, group: int) -> None:
        self._unmap(slot, group, slot.pages[group].pop())

    def unmap_first(self, slot: Slot, group: int) -> None:
        self._unmap(slot, group, slot.pages[group].popleft())

    def unmap_from(self, slot: Slot, group: int, offset: int) -> None:
        while slot.pages[group] and slot.pages[group][-1].start >= offset:
            self.unmap_last(slot, group)

    def set_taken(self, slot: Slot, taken: bool) -> None:
        slot.taken = taken
        for pages in slot.pages:
            for page in pages:
                self._add_holders(page, 0, 1 if taken else -1)

    def attach(self, slot: Slot, group: int, *pages: Page) -> None:
        """Records that the slot maps these pages, without adding a call to the plan."""
        slot.pages[group].extend(pages)
        for page in pages:
            self._add_holders(page, 1, slot.taken)
        self._update_capacity(slot, len(pages) * self.groups[group].buffers)

    def _unmap(self, slot: Slot, group: int, page: Page) -> None:
        self._add_holders(page, -1, -slot.taken)
        self._update_capacity(slot, -self.groups[group].buffers)
        if loan := self._loans.get(page):
            if slot in loan.borrowers:
                return self._end_borrowing(slot, page)
            if slot is loan.lender:  # The newest borrower takes over, since it is likely to be evicted last.
                loan.lender = next(reversed(loan.borrowers))
                self.operations.append(Map(group, loan.lender.req_id, page.start, page.end, slot.req_id))
                self._end_borrowing(loan.lender, page)
        # A plan never unmaps a page that its own step uses, so the unmap need wait for no later step than the last.
        self.operations.append(Unmap(group, slot.req_id, page.start, min(slot.last_step, self.plan.step - 1)))

    def _end_borrowing(self, slot: Slot, page: Page) -> None:
        del self._loans[page].borrowers[slot]
        if not self._loans[page].borrowers:
            del self._loans[page]

    def _add_holders(self, page: Page, holders: int, taken_holders: int) -> None:
        self.mapped_bytes += page.size * (bool(page.holders + holders) - bool(page.holders))
        self.taken_bytes += page.size * (bool(page.taken_holders + taken_holders) - bool(page.taken_holders))
        page.holders += holders
        page.taken_holders += taken_holders

    def _update_capacity(self, slot: Slot, mappings: int) -> None:
        self.mappings += mappings
        slot.capacity = min([group.tokens_in(slot.end(index)) for index, group in enumerate(self.groups)])
        if slot.cached > slot.capacity:  # a recurrent state is of no use with fewer tokens than it has seen
            slot.cached = 0 if self.has_states else slot.capacity
