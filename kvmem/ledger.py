"""Decides which slot a request gets, and which pages are mapped, shared and reclaimed. It holds no tensor.

It does the job of vLLM's KVCacheManager. A *slot* is the address range of one whole sequence, not of one token as in
vLLM's slot_mapping. Its index is the vAttention paper's *reqId*, so idle slots have one too, and a preempted request
may get another. A *branch* is a slot that maps the pages of another slot's prefix, and copies the last, partly filled
one and any recurrent state. A *snapshot* is an idle branch, which keeps a point that its source is about to lose. The
*coming step* is the one whose plan is being written. The step before it may still be running.
"""

import bisect
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import islice, takewhile
from operator import attrgetter

from vattn.kvmem.geometry import MAX_DISCARDED_TOKENS, Geometry, round_up
from vattn.kvmem.grant import Grant
from vattn.kvmem.idle import IdleSlots
from vattn.kvmem.pages import Page, PageRange, PageTable, Slot
from vattn.kvmem.plan import Copy, Map, Plan

EAGER_PAGES = 16  # eager allocation maps this many pages in one idle slot, over all its buffers


class Ledger:
    """For each step, the caller uses `free`, `take` and `grow`, then `commit`s the plan, and later `confirm`s it.

    A slot is either taken by a request or idle. An idle slot keeps its pages until memory runs low (deferred
    reclamation), and its cached tokens with them. A page that several slots hold is never written.
    """

    min_prefix_tokens = 1  # a shorter cached prefix is not worth giving to `take`

    def __init__(
        self,
        geometry: Geometry,
        ceiling: int,
        *,
        max_mappings: int = 2**62,
        background_mapping: bool = True,
        deferred_reclamation: bool = True,
        eager_allocation: bool = True,
    ) -> None:
        self.geometry = geometry
        self.table = PageTable(geometry)
        self.slots = self.table.slots
        self.grant = Grant(ceiling - ceiling % geometry.page_bytes)
        self.max_mappings = max_mappings
        self.background_mapping = background_mapping
        self.deferred_reclamation = deferred_reclamation
        self.eager_tokens = 0
        if eager_allocation and geometry.token_bytes:
            pages = max(EAGER_PAGES, geometry.buffers)
            self.eager_tokens = min(pages * geometry.page_bytes // geometry.token_bytes, geometry.max_tokens)
        self.must_wait = False  # the last `take` or `grow` failed only because it must wait for a later step
        self._idle = IdleSlots(self.table)
        # `commit` clears the rest.
        self._prefetches: list[tuple[Slot, int, int]] = []  # the arguments of `prefetch`
        self._trims: dict[Slot, int] = {}  # slots whose pages beyond this many tokens will be unmapped
        self._slides: dict[Slot, int] = {}  # the arguments of `slide`
        self._has_new_snapshots = False
        self._shortfall = 0  # bytes that were wanted while the pool was too small for them

    @property
    def truncated_req_ids(self) -> set[int]:
        """The reqIds of slots that may have lost cached tokens. The caller reads this set and clears it."""
        return self._idle.truncated_req_ids

    @property
    def available_bytes(self) -> int:
        """Bytes that taken slots could still get, by growing the pool or evicting idle slots."""
        return self.grant.reachable_bytes - self.table.taken_bytes

    @property
    def idle_bytes(self) -> int:
        return self.table.mapped_bytes - self.table.taken_bytes

    @property
    def num_snapshots(self) -> int:
        """With recurrent states, every cached slot counts: it holds the state at its last token."""
        return len(self._idle.cached if self.table.has_states else self._idle.snapshots)

    def is_snapshot(self, req_id: int) -> bool:
        return self.slots[req_id] in self._idle.snapshots

    def snapshots_since(self, step: int) -> list[int]:
        """The reqIds of the snapshots that were taken for that step or a later one."""
        return [slot.req_id for slot, taken_at in self._idle.snapshots.items() if taken_at >= step]

    @property
    def longest_request(self) -> int:
        """The most tokens that a request running alone is sure to get."""
        return self.longest_request_beside(0)

    def longest_request_beside(self, size: int) -> int:
        """The same, if `size` bytes of the pool are taken for something else."""
        geometry = self.geometry
        limit = min(self.grant.ceiling, self.max_mappings * geometry.page_bytes) - round_up(size, geometry.page_bytes)
        lengths = range(geometry.tile, geometry.max_tokens + 1, geometry.tile)
        return bisect.bisect_right(lengths, limit, key=geometry.peak_bytes) * geometry.tile

    def reusable(self, req_id: int, tokens: int) -> bool:
        """Whether a request can continue after the slot's first `tokens` tokens. A window or state may be past them."""
        slot = self.slots[req_id]
        return self._has_windows_at(slot, tokens) and (tokens == slot.cached or not self.table.has_states)

    def has_windows_at(self, req_id: int, position: int) -> bool:
        """Whether all that a query at `position` reads is still mapped."""
        return self._has_windows_at(self.slots[req_id], position)

    def has_slid(self, req_id: int) -> bool:
        """Whether a sliding window has moved on far enough that the slot's first pages are unmapped."""
        return any(pages and pages[0].start for pages in self.slots[req_id].pages)

    def exclusive_bytes(self, req_id: int) -> int:
        """How much `available_bytes` would grow if this taken slot were freed."""
        return sum(page.size for pages in self.slots[req_id].pages for page in pages if page.taken_holders == 1)

    def shareable_bytes(self, req_id: int, tokens: int) -> int:
        """The bytes of the first `tokens` tokens that a branch gets for free, as a taken slot has them already."""
        return sum(
            page.size for pages in self._whole_pages(self.slots[req_id], tokens) for page in pages if page.taken_holders
        )

    def take(self, tokens: int, known_length: int = 0, source: int | None = None, prefix_tokens: int = 0) -> int | None:
        """Takes a slot with `tokens` tokens mapped, and returns its reqId, or None if there is no room.

        `known_length` is the length that the request is sure to reach, which decides the sizes of its pages. With a
        `source`, the slot starts with that slot's first `prefix_tokens`: it is the source itself or a branch of it.
        """
        known_length = max(known_length, tokens)
        if source is None:
            slot = self._take_fresh(tokens, known_length)
        else:
            slot = self._continue(self.slots[source], prefix_tokens, tokens, known_length)
        if slot is None:
            return None
        slot.last_step = self.table.plan.step
        self._trims[slot] = max(known_length, self.eager_tokens)
        return slot.req_id

    def snapshot(self, req_id: int, tokens: int) -> int | None:
        """Caches a taken slot's first `tokens` tokens in another slot. Returns that, or None if there is no room.

        A recurrent state is copied as it is before the coming step, so it must then have seen just those tokens.
        """
        source = self.slots[req_id]
        self.must_wait = False
        if not (self.deferred_reclamation and self._has_windows_at(source, tokens)):
            return None
        if self.available_bytes < self.geometry.state_bytes:  # then evicting would be in vain
            return None
        if not (slot := self._branch(source, tokens, tokens, tokens, borrows=True)):
            return None
        self.free(slot.req_id, tokens)
        self._idle.pinned[slot] = tokens
        self._idle.snapshots[slot] = slot.last_step = self.table.plan.step
        self._has_new_snapshots = True
        return slot.req_id

    def rank(self, req_id: int, worth: float) -> None:
        """Has a cached slot evicted the later, the more it is worth for its bytes. With 0, it is the next to go."""
        self._idle.rank(self.slots[req_id], worth)

    def grow(self, req_id: int, tokens: int, known_length: int = 0) -> bool:
        """Makes sure that the coming step finds `tokens` tokens mapped. False if there is no room."""
        slot = self.slots[req_id]
        if slot in self._trims:
            self._trims[slot] = max(self._trims[slot], tokens)
        if tokens > slot.capacity and not self._extend(slot, tokens, known_length):
            return False
        slot.last_step = self.table.plan.step
        return True

    def prefetch(self, req_id: int, tokens: int, known_length: int = 0) -> None:
        """Maps `tokens` tokens in the background, for the step after the coming one."""
        slot = self.slots[req_id]
        if tokens > slot.capacity and self.background_mapping:
            self._prefetches.append((slot, min(tokens, self.geometry.max_tokens), known_length))

    def slide(self, req_id: int, position: int) -> None:
        """Unmaps the pages behind the sliding windows at `position`. No earlier query may be left to run."""
        self._slides[self.slots[req_id]] = position

    def free(self, req_id: int, cached: int = 0) -> None:
        """Makes a slot idle. It keeps its first `cached` tokens for as long as memory allows."""
        slot = self.slots[req_id]
        self.table.set_taken(slot, False)
        slot.cached = cached if self.deferred_reclamation else 0
        if not self.deferred_reclamation:
            self._trims[slot] = 0
        self._idle.update(slot)

    def forget(self, req_id: int) -> None:
        """Drops an idle slot's cached tokens. Its pages stay."""
        self._idle.forget(self.slots[req_id])

    def eviction_candidates(self, size: int, slots: int) -> Iterator[tuple[int, int]]:
        """The cached tokens that freeing `size` bytes and `slots` slots would evict, as (reqId, first token lost)."""
        return ((slot.req_id, first) for slot, first in self._idle.eviction_candidates(size, slots))

    def pin(self, req_id: int, tokens: int) -> None:
        """Keeps an idle slot's first `tokens` tokens mapped, because the coming step reads them."""
        slot, pinned = self.slots[req_id], self._idle.pinned
        pinned[slot], slot.last_step = max(tokens, pinned.get(slot, 0)), self.table.plan.step
        self._map_borrowed(slot, tokens)

    def make_room(self, size: int, mappings: int) -> bool:
        """Evicts idle pages so that the coming step can map `size` more bytes. If it cannot, see `must_wait`."""
        grant, wanted = self.grant, self.table.mapped_bytes + size
        self.must_wait = grant.confirmed_bytes < min(wanted, grant.reachable_bytes)
        if grant.confirmed_bytes < wanted:
            self._shortfall += size
        if not self.must_wait and self._idle.evict(grant.confirmed_bytes - size, self.max_mappings - mappings):
            return True
        # New snapshots can be evicted in the next step, which is better than preempting a request.
        self.must_wait |= self._has_new_snapshots
        return False

    def commit(self, extra_bytes: int = 0, release_bytes: int = 0) -> Plan:
        """Finishes the coming step's plan.

        The plan asks for a pool of `extra_bytes` more than are mapped. It unmaps up to `release_bytes` of idle pages.
        """
        table, plan = self.table, self.table.plan
        table.operations = plan.ahead
        self._has_new_snapshots = False
        for slot, tokens, known_length in self._prefetches:
            if slot.taken:
                self._extend(slot, tokens, known_length)
        self._trim()
        if release_bytes:
            self._idle.evict(table.mapped_bytes - release_bytes, self.max_mappings)
        elif self.eager_tokens:
            self._map_eagerly()
        wanted = table.mapped_bytes + max(extra_bytes, self._shortfall)
        plan.pool_bytes = self.grant.ask(plan.step, round_up(wanted, self.geometry.page_bytes))
        self._idle.pinned, self._prefetches, self._trims, self._slides, self._shortfall = {}, [], {}, {}, 0
        table.start_plan(plan.step + 1)
        return plan

    def confirm(self, plan: Plan, held: int) -> None:
        """Every rank has applied `plan`, and then held at least `held` bytes."""
        self.grant.confirm(plan, held)

    def restore(
        self, mapped: Iterable[tuple[Map, Hashable]], held: int, cached: Mapping[int, int] | None = None
    ) -> None:
        """Rebuilds the page table after a plan failed partway, or from the pages of an earlier process.

        `mapped` has each real mapping, and its page's id. `cached` has the tokens that idle slots hold, by reqId.
        """
        old, table = self.table, PageTable(self.geometry)
        table.start_plan(old.plan.step)
        for slot, before in zip(table.slots, old.slots, strict=True):
            slot.taken, slot.last_step = before.taken, before.last_step
        pages: dict[Hashable, Page] = {}
        for (group, req_id, start, end, _), identity in sorted(mapped, key=lambda pair: pair[0][:3]):
            page = pages.setdefault(identity, Page(start, end, (end - start) * table.groups[group].buffers))
            table.attach(table.slots[req_id], group, page)
        self.table, self.slots = table, table.slots
        self._idle = IdleSlots(table)
        for req_id, tokens in (cached or {}).items():
            table.slots[req_id].cached = tokens
            self._idle.update(table.slots[req_id])
        self._trims = {} if self.deferred_reclamation else dict.fromkeys(self._idle.premapped, 0)
        self.grant = Grant(self.grant.ceiling)
        self.grant.requested_bytes = self.grant.confirmed_bytes = held

    # Taking a slot

    def _take_fresh(self, tokens: int, known_length: int) -> Slot | None:
        """A slot for a request that reuses no tokens. One that has pages is preferred, as they cost no mapping call."""
        slot = self._premapped_slot(known_length)
        if slot is None:
            slot = self._idle.first_unpinned(self._idle.cached)
            missing_bytes = self.table.mapped_bytes + self.geometry.bytes_for(known_length) - self.grant.reachable_bytes
            # A cached slot is reused only if eviction would empty it anyway.
            if not slot or slot.capacity > known_length or self._idle.can_free_without_loss(missing_bytes):
                slot = self._idle.first_unpinned(self._idle.unmapped) or slot
        if slot is None:
            self.must_wait = bool(self._idle.pinned)
            return None
        for index, pages in enumerate(slot.pages):
            if pages and (pages[0].start > 0 or any(page.holders > 1 for page in pages)):
                self.table.unmap_from(slot, index, 0)
        self._idle.forget(slot)
        return self._take_in_place(slot, tokens, known_length)

    def _premapped_slot(self, known_length: int) -> Slot | None:
        """Of the slots that have pages and no tokens, the smallest that is large enough, or else the largest."""
        mapped = [slot for slot in self._idle.premapped if slot not in self._idle.pinned]
        return min(
            mapped, key=lambda slot: (slot.capacity < known_length, abs(slot.capacity - known_length)), default=None
        )

    def _continue(self, source: Slot, prefix_tokens: int, tokens: int, known_length: int) -> Slot | None:
        """The source itself or a branch of it. A snapshot may serve others, so it is taken only if no branch fits."""
        in_place = self._can_take_in_place(source, prefix_tokens)
        if not in_place or source in self._idle.snapshots:
            slot = self._branch(source, prefix_tokens, tokens, known_length)
            if slot or self.must_wait or not in_place or source.cached < prefix_tokens:
                return slot
        return self._take_in_place(source, tokens, known_length)

    def _map_borrowed(self, slot: Slot, tokens: int) -> None:
        for index, group in enumerate(self.table.groups):
            self.table.map_borrowed(slot, index, 0, group.bytes_for(tokens))

    def _can_take_in_place(self, slot: Slot, prefix_tokens: int) -> bool:
        """Whether a request can take this slot itself: it loses few cached tokens, and writes no shared page."""
        if slot.taken or slot in self._idle.pinned or slot.cached - prefix_tokens > MAX_DISCARDED_TOKENS:
            return False
        return not any(
            page.holders > 1 and page.end > group.bytes_for(prefix_tokens)
            for group, pages in zip(self.table.groups, slot.pages, strict=True)
            for page in pages
        )

    def _take_in_place(self, slot: Slot, tokens: int, known_length: int) -> Slot | None:
        self._idle.pinned[slot] = self.geometry.max_tokens  # so that making room does not evict this very slot
        fits = tokens <= slot.capacity or self._extend(slot, tokens, known_length)
        del self._idle.pinned[slot]
        return self._occupy(slot) if fits else None

    def _branch(
        self, source: Slot, prefix_tokens: int, tokens: int, known_length: int, borrows: bool = False
    ) -> Slot | None:
        """Takes another slot for the source's first `prefix_tokens`. Whole pages are shared, and the rest is copied.

        If it `borrows` the shared pages, they are not mapped in it yet.
        """
        table, earlier_pin = self.table, self._idle.pinned.get(source)
        self._idle.pinned[source] = max(prefix_tokens, earlier_pin or 0)
        shared = self._whole_pages(source, prefix_tokens)
        ends = [whole[-1].end if whole else pages[0].start for whole, pages in zip(shared, source.pages, strict=True)]
        for index, pages in enumerate(shared):  # the source may still have pages behind the sliding window
            del pages[
                : bisect.bisect_right(
                    pages, self._window_start(index, prefix_tokens - MAX_DISCARDED_TOKENS), key=attrgetter("end")
                )
            ]
        aliases = sum(len(pages) * group.buffers for pages, group in zip(shared, table.groups, strict=True))
        slot = self._idle.first_unpinned(self._idle.unmapped, self._idle.premapped, self._idle.cached)
        if slot is None:
            self.must_wait = len(self._idle.pinned) > 1
        else:
            self._idle.clear(slot)
        if slot is None or (spans := self._find_room(ends, tokens, known_length, aliases)) is None:
            if earlier_pin is None:
                del self._idle.pinned[source]
            return None
        self._occupy(slot)
        for index, (group, pages, end) in enumerate(zip(table.groups, shared, ends, strict=True)):
            if pages:
                (table.borrow if borrows else table.alias)(slot, index, pages, source)
            if end < group.bytes_for(prefix_tokens):
                table.map_borrowed(source, index, end, group.bytes_for(prefix_tokens))
                table.plan.copies.append(Copy(index, slot.req_id, end, group.bytes_for(prefix_tokens), source.req_id))
                source.last_step = table.plan.step
        for span in spans:
            table.map(slot, span)
        return slot

    def _occupy(self, slot: Slot) -> Slot:
        self._map_borrowed(slot, self.geometry.max_tokens)
        self.table.set_taken(slot, True)
        slot.cached = 0
        self._idle.update(slot)
        return slot

    def _whole_pages(self, slot: Slot, tokens: int) -> list[list[Page]]:
        """For each group, the pages that the slot's first `tokens` tokens fill for good. A state has none."""

        def before(pages: Iterable[Page], end: int) -> list[Page]:
            return list(takewhile(lambda page: page.end <= end, pages))

        ends = (0 if group.is_state else group.bytes_for(tokens) for group in self.table.groups)
        return [before(pages, end) for pages, end in zip(slot.pages, ends, strict=True)]

    def _has_windows_at(self, slot: Slot, tokens: int) -> bool:
        return all(
            pages and pages[0].start <= self._window_start(index, tokens) for index, pages in enumerate(slot.pages)
        )

    # Finding memory

    def _extend(self, slot: Slot, tokens: int, known_length: int) -> bool:
        spans = self._find_room([slot.end(index) for index in range(len(slot.pages))], tokens, known_length)
        for span in spans or ():
            self.table.map(slot, span)
        return spans is not None

    def _find_room(self, ends: list[int], tokens: int, known_length: int, aliases: int = 0) -> list[PageRange] | None:
        """The pages that take a slot from `ends` to `tokens`, after evicting to make room; None if they do not fit.

        `aliases` is the number of mappings that the slot needs for shared pages.
        """
        spans = self.table.pages_needed(ends, tokens, known_length)
        size, mappings = self._cost(spans)
        if self.make_room(size, mappings + aliases):
            return spans
        if self.must_wait:
            return None
        # A large page may reach past what is needed now, so try again with no more than that.
        return self._find_room(ends, tokens, tokens, aliases) if known_length > tokens else None

    def _cost(self, spans: list[PageRange]) -> tuple[int, int]:
        """In bytes, and in mappings."""
        buffers = [self.table.groups[group].buffers for group, _, _ in spans]
        return sum((end - start) * count for (_, start, end), count in zip(spans, buffers, strict=True)), sum(buffers)

    # Work that runs in the background, beside the step

    def _window_start(self, index: int, position: int) -> int:
        """The first byte that a query at `position` may read in a group."""
        group, tile = self.table.groups[index], self.geometry.tile
        return 0 if group.window is None else group.bytes_for(max(0, position - group.window) // tile * tile)

    def _trim(self) -> None:
        """Unmaps a reused slot's pages beyond what its request needs, and the pages behind sliding windows."""
        table = self.table
        prefetched = {slot: tokens for slot, tokens, _ in self._prefetches}
        for slot, tokens in self._trims.items():
            prefix_tokens = max(tokens, slot.cached, prefetched.get(slot, 0), self._idle.pinned.get(slot, 0))
            for index, group in enumerate(table.groups):
                table.unmap_from(slot, index, group.bytes_for(prefix_tokens))
            self._idle.update(slot)
        for slot, position in self._slides.items():
            if slot not in self._idle.pinned:
                for index in range(len(slot.pages)):
                    self._unmap_behind_window(slot, index, position)

    def _unmap_behind_window(self, slot: Slot, index: int, position: int) -> None:
        """Shared pages are unmapped one in a step, if the pool has room.

        They free no memory, and the next step would have to wait for many calls at once.
        """
        pages, start = slot.pages[index], self._window_start(index, position)
        if len(pages) < 2 or pages[0].end > start:
            return
        behind = list(takewhile(lambda page: page.end <= start, islice(pages, len(pages) - 1)))
        can_wait = len(behind) > 1 and all(page.holders > 1 for page in behind) and self._has_room_for_any_request()
        for _ in range(1 if can_wait else len(behind)):
            self.table.unmap_first(slot, index)

    def _has_room_for_any_request(self) -> bool:
        room = min(self.available_bytes, (self.max_mappings - self.table.mappings) * self.geometry.page_bytes)
        return room >= self.geometry.peak_bytes(self.geometry.max_tokens)

    def _map_eagerly(self) -> None:
        """Keeps one idle slot mapped for the next request, if that needs no eviction."""
        slot = self._idle.first_unpinned(self._idle.unmapped)
        if self._idle.premapped or slot is None:
            return
        table = self.table
        spans = table.pages_needed([0] * len(slot.pages), self.eager_tokens, 0)
        size, mappings = self._cost(spans)
        if table.mapped_bytes + size <= self.grant.confirmed_bytes and table.mappings + mappings <= self.max_mappings:
            for span in spans:
                table.map(slot, span)
            self._idle.update(slot)
        elif table.mapped_bytes + size <= self.grant.reachable_bytes:
            self._shortfall += size
