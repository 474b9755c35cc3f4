"""The ledger for a pooling model, whose requests end with their prefill.

The device computes a short prompt in less time than it takes to map its small pages, and few such prompts come twice.
So only the latest of them stay cached, and new requests take over the slots of the others with their pages in place.
"""

import bisect
from collections import OrderedDict
from operator import attrgetter
from typing import Any

from vattn.kvmem.geometry import PAGES_PER_LARGE, Geometry, round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.pages import PageRange, Slot
from vattn.kvmem.plan import Copy, Plan

SHORT_TOKENS = 1024  # a longer prompt is cached until memory runs low, and a longer prefix is shared and not copied
# So many of the latest short prompts stay cached, as long as they hold no more than this share of the pool.
RECENT_PROMPTS, RECENT_SHARE = 256, 0.5
MAX_SMALL_PAGES = 3  # a prompt that needs more gets a large page

_capacity = attrgetter("capacity")


def can_recycle(geometry: Geometry) -> bool:
    """It takes one buffer, in which a slot keeps all its tokens: no recurrent state and no sliding window."""
    return len(geometry.groups) == geometry.buffers == 1 and not geometry.groups[0].window


class RecyclingLedger(Ledger):
    """It needs deferred reclamation, and a geometry that `can_recycle`."""

    min_prefix_tokens = 16  # Most prompts share their first token, and a copy costs more than computing so few.

    def __init__(self, geometry: Geometry, ceiling: int, **options: Any) -> None:
        super().__init__(geometry, ceiling, **options)
        self._recent: OrderedDict[int, int] = OrderedDict()  # the bytes of cached short prompts' slots, by reqId
        self._recent_bytes = 0
        self._by_capacity: list[Slot] | None = None  # the premapped slots, sorted once for the coming step

    def shareable_bytes(self, req_id: int, tokens: int) -> int:
        return super().shareable_bytes(req_id, tokens) if tokens > SHORT_TOKENS else 0

    def free(self, req_id: int, cached: int = 0) -> None:
        super().free(req_id, cached)
        if not 0 < cached <= SHORT_TOKENS:
            return
        recent, max_bytes = self._recent, self.grant.reachable_bytes * RECENT_SHARE
        recent[req_id] = self.slots[req_id].end(0)
        self._recent_bytes += recent[req_id]
        while len(recent) > RECENT_PROMPTS or (self._recent_bytes > max_bytes and len(recent) > 1):
            oldest, size = recent.popitem(last=False)
            self._recent_bytes -= size
            self.forget(oldest)

    def commit(self, extra_bytes: int = 0, release_bytes: int = 0) -> Plan:
        # No slot is trimmed, since its request ends within a few steps and the next may need all its pages.
        self._trims, self._by_capacity = {}, None
        if self.eager_tokens and not (release_bytes or self.grant.refused):
            # The pool keeps its size too. It would otherwise create and release pages whenever the queue changes.
            extra_bytes = max(extra_bytes, self.grant.requested_bytes - self.table.mapped_bytes)
        return super().commit(extra_bytes, release_bytes)

    def _premapped_slot(self, known_length: int) -> Slot | None:
        if self._by_capacity is None:
            self._by_capacity = sorted(self._idle.premapped, key=_capacity)
        slots, tokens = self._by_capacity, round_up(known_length, self.geometry.tile)
        while slots:
            slot = slots.pop(min(bisect.bisect_left(slots, tokens, key=_capacity), len(slots) - 1))
            if slot in self._idle.premapped and slot not in self._idle.pinned:
                return slot
        return super()._premapped_slot(known_length) or self._short_prompt_to_evict(tokens)

    def _short_prompt_to_evict(self, tokens: int) -> Slot | None:
        """In a full pool, the slot that eviction would take next, if it has a short prompt."""
        size = self.geometry.bytes_for(tokens) + PAGES_PER_LARGE * self.geometry.page_bytes
        if self.table.mapped_bytes + size <= self.grant.reachable_bytes:
            return None
        slot = self._idle.first_unpinned(self._idle.cached)
        return slot if slot and slot.req_id in self._recent else None

    def _continue(self, source: Slot, prefix_tokens: int, tokens: int, known_length: int) -> Slot | None:
        """A short prefix is copied into a slot that has pages. To share its pages, that slot must lose its own."""
        if prefix_tokens > SHORT_TOKENS or self._can_take_in_place(source, prefix_tokens):
            return super()._continue(source, prefix_tokens, tokens, known_length)
        was_pinned = source in self._idle.pinned
        self.pin(source.req_id, prefix_tokens)
        if slot := self._take_fresh(tokens, known_length):
            size = self.table.groups[0].bytes_for(prefix_tokens)
            self.table.plan.copies.append(Copy(0, slot.req_id, 0, size, source.req_id))
        elif not was_pinned:  # The request may yet fit without its prefix, once the source is evicted.
            del self._idle.pinned[source]
        return slot

    def _occupy(self, slot: Slot) -> Slot:
        self._recent_bytes -= self._recent.pop(slot.req_id, 0)
        return super()._occupy(slot)

    def _find_room(self, ends: list[int], tokens: int, known_length: int, aliases: int = 0) -> list[PageRange] | None:
        """If there is room, one large page takes the place of the small ones at a prompt's end."""
        small, large = self.geometry.page_bytes, PAGES_PER_LARGE * self.geometry.page_bytes
        body = [span for span in self.table.pages_needed(ends, tokens, known_length) if span[2] - span[1] >= large]
        start, wanted = body[-1][2] if body else ends[0], tokens * self.geometry.token_bytes
        end, size = start + large, start + large - ends[0]
        if (
            max(start, MAX_SMALL_PAGES * small) < wanted <= end <= self.geometry.slot_bytes
            and size <= self.available_bytes
        ):
            if self.make_room(size, len(body) + 1 + aliases):
                return [*body, (0, start, end)]
            if self.must_wait:
                return None
        return super()._find_room(ends, tokens, known_length, aliases)
