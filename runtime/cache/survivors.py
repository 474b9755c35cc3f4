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
    groups, survivors = ledger.geometry.groups, Survivors()
    computing, limits = Counter[int](), dict[int, int]()  # by reqId: tokens in flight, and the most that can survive
    for step, plan in in_flight:
        computing.update(dict(zip(step.req_ids, step.counts, strict=True)))
        limits |= {admission.req_id: 0 for admission in step.admitted}
        limits |= {copy.req_id: 0 for copy in step.kv_transfers.copies}
        for call in (*plan.now, *plan.copies, *plan.ahead):
            # The ledger no longer has the pages that are unmapped, and side slots do not survive.
            if not isinstance(call, Unmap) and call.group < len(groups):
                limit = groups[call.group].tokens_in(call.start)
                limits[call.req_id] = min(limits.get(call.req_id, limit), limit)
    for req_id, key in slots.contents():
        length = num_tokens_in(key)
        tokens = min(length - computing[req_id], limits.get(req_id, length))
        # A recurrent state cannot go back to an earlier token.
        if tokens <= 0 or (ledger.table.has_states and tokens < length):
            continue
        kept = [
            [(Map(index, req_id, page.start, page.end), page) for page in pages if page.start < group.bytes_for(tokens)]
            for index, (group, pages) in enumerate(zip(groups, ledger.slots[req_id].pages, strict=True))
        ]
        if all(kept):  # a sliding window may have moved past them
            survivors.keys[req_id] = key[: key_size(tokens)]
            survivors.pages += [each for pages in kept for each in pages]
    return survivors
