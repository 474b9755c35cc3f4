"""Counts each slot's mapped pages, for /status. It exposes no token ids."""

from dataclasses import dataclass
from typing import NamedTuple

from vattn.kvmem.geometry import round_up
from vattn.kvmem.ledger import Ledger


class SlotPages(NamedTuple):
    """In small pages."""

    req_id: int
    running: bool
    shared: int  # other slots map them too
    live: int  # its own, with a running request's tokens
    cached: int  # its own, with the tokens that an idle slot remembers
    premapped: int  # its own, with nothing in them yet
    state: int = 0  # a running request's recurrent state
    snapshot: int = 0  # the recurrent state that an idle slot remembers


@dataclass(frozen=True)
class Occupancy:
    page_bytes: int
    slots: list[SlotPages]  # those that have pages
    shared_pages: int  # each counted once


def measure_occupancy(ledger: Ledger, computed: dict[int, int]) -> Occupancy:
    """`computed` has the tokens of each taken reqId. The ledger may change meanwhile, so slots can be a step apart."""
    table, unit = ledger.table, ledger.table.page_bytes
    slots, shared_pages = [], set()
    for slot in table.slots:
        tokens, shared, filled, empty = computed.get(slot.req_id, slot.cached), 0, 0, 0
        state = ledger.geometry.state_bytes // unit if tokens or slot.req_id in computed else 0
        for group, pages in zip(table.groups, slot.pages, strict=True):
            if group.is_state and state:
                continue
            if not (held := list(pages)):  # copied in one go
                continue
            start, end, aliased = held[0].start, held[-1].end, [page for page in held if page.holders > 1]
            mark = min(max(round_up(group.bytes_for(tokens), unit), aliased[-1].end if aliased else start), end)
            size = sum([page.size for page in aliased])
            shared += size // unit
            filled += ((mark - start) * group.buffers - size) // unit
            empty += (end - mark) * group.buffers // unit
            shared_pages.update(aliased)
        if shared or filled or empty:
            running = slot.req_id in computed
            pages_by_use = (filled, 0, empty, state, 0) if running else (0, filled, empty, 0, state)
            slots.append(SlotPages(slot.req_id, running, shared, *pages_by_use))
    return Occupancy(unit, slots, sum(page.size for page in shared_pages) // unit)
