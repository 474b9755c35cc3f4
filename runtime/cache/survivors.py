"""Finds the part of the cache that is sure to be right after the workers have died, for their successors to map.

The workers may have done any part of the steps in flight. So a slot survives only as far as none of those touches it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from vattn.kvmem.ledger import Ledger
from vattn.kvmem.pages import Page
from vattn.kvmem.plan import Map, Plan, Unmap
from vattn.protos.worker_pb2 import Step
from vattn.runtime.cache.keys import key_size, num_tokens_in
from vattn.runtime.cache.slots import Slots


@dataclass
class Survivors:
    keys: dict[int, bytes] = field(default_factory=dict)  # by reqId, with those of running requests last
    pages: list[tuple[Map, Page]] = field(default_factory=list)  # slots that share a page have the same object

    @property
    def size(self) -> int:
        return sum(page.size for page in {page for _, page in self.pages})

    def restore(self, ledger: Ledger) -> None:
        """Make them a new ledger's idle slots."""
        ledger.restore(self.pages, self.size, {req_id: num_tokens_in(key) for req_id, key in self.keys.items()})


def find_survivors(ledger: Ledger, slots: Slots, in_flight: Iterable[tuple[Step, Plan]]) -> Survivors:
    table, groups, survivors = ledger.table, ledger.geometry.groups, Survivors()
    computing, limits = Counter[int](), dict[int, int]()  # by reqId: tokens in flight, and the most that can survive
    first_mapped = dict[tuple[int, int], int]()  # by (group, reqId): the first byte that those steps map or copy to
    for step, plan in in_flight:
        limits |= dict.fromkeys(ledger.snapshots_since(plan.step), 0)
        computing.update(dict(zip(step.req_ids, step.counts, strict=True)))
        limits |= {admission.req_id: 0 for admission in step.admitted}
        limits |= {copy.req_id: 0 for copy in step.kv_transfers.copies}
        for call in (*plan.now, *plan.copies, *plan.ahead):
            # The ledger no longer has the pages that are unmapped, and side slots do not survive.
            if not isinstance(call, Unmap) and call.group < len(groups):
                limit = groups[call.group].tokens_in(call.start)
                limits[call.req_id] = min(limits.get(call.req_id, limit), limit)
                first_mapped[call[:2]] = min(first_mapped.get(call[:2], call.start), call.start)

    def mapping(group: int, req_id: int, page: Page) -> Map:
        """The next workers find a borrowed page where its lender had mapped it."""
        lender = table.lender(ledger.slots[req_id], page)
        return Map(group, req_id, page.start, page.end, lender.req_id if lender else None)

    def was_mapped(page: Map) -> bool:
        return page.source is None or page.end <= first_mapped.get((page.group, page.source), page.end)

    for req_id, key in slots.contents():
        length = num_tokens_in(key)
        tokens = min(length - computing[req_id], limits.get(req_id, length))
        # A recurrent state cannot go back to an earlier token.
        if tokens <= 0 or (table.has_states and tokens < length):
            continue
        kept = [
            [(mapping(index, req_id, page), page) for page in pages if page.start < group.bytes_for(tokens)]
            for index, (group, pages) in enumerate(zip(groups, ledger.slots[req_id].pages, strict=True))
        ]
        # A sliding window may have moved past them.
        if all(kept) and all(was_mapped(each) for pages in kept for each, _ in pages):
            survivors.keys[req_id] = key[: key_size(tokens)]
            survivors.pages += [each for pages in kept for each in pages]
    return survivors
