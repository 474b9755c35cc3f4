"""How much physical memory each step asks the workers to hold, and how much it gives back to the device."""

from collections.abc import Collection
from itertools import islice

from vattn.kvmem.geometry import round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.plan import Plan
from vattn.runtime.scheduling.queue import WaitingQueue
from vattn.runtime.scheduling.request import Request

# Memory is requested this many steps ahead: the workers confirm it two steps later, and pages are mapped a step early.
LOOKAHEAD_STEPS = 4
MAX_LOOKAHEAD_REQUESTS = 256  # the most waiting requests that memory is asked for
SHRINK_BYTES = 1 << 30  # the most that one step gives back, so that a new request never waits long behind that
# An engine with too little memory to run anything retries HOLD_POLLS times, then releases it for RELEASE_POLLS retries.
HOLD_POLLS, RELEASE_POLLS = 20, 3


class MemoryDemand:
    def __init__(
        self,
        ledger: Ledger,
        running: Collection[Request],
        waiting: WaitingQueue,
        max_num_seqs: int,
        max_budget: int,
        stages: int,
    ) -> None:
        self._steps_ahead = LOOKAHEAD_STEPS + stages - 1  # Each further pipeline stage delays a confirmation by a step.
        self.lookahead_tokens = self._steps_ahead * max_budget  # the most that are computed in those steps
        self._ledger, self._running, self._waiting = ledger, running, waiting
        self._max_num_seqs, self._max_budget = max_num_seqs, max_budget
        self._starved_polls = 0
        self.growth = 0  # bytes that the requests in this step will soon need; the scheduler adds to it

    def commit(self, shrink: bool, polled: bool) -> Plan:
        """Close the step's memory plan. With `shrink`, idle pages go back to the device."""
        ledger = self._ledger
        if self._should_release_memory(polled):
            plan = ledger.commit(0, SHRINK_BYTES)
            ledger.grant.mark_reduced(plan.step)
        else:
            plan = ledger.commit(self._expected_bytes(shrink), SHRINK_BYTES if shrink else 0)
        self.growth = 0
        return plan

    def bytes_evicted_soon(self, shrink: bool) -> int:
        """How much of the prefix cache may be evicted within the next few steps."""
        ledger = self._ledger
        growth = self._steps_ahead * (self._max_budget * ledger.geometry.token_bytes + 2 * ledger.geometry.state_bytes)
        return max(ledger.table.mapped_bytes + growth - ledger.grant.reachable_bytes, SHRINK_BYTES if shrink else 0)

    def _should_release_memory(self, polled: bool) -> bool:
        """Without this, two engines on a GPU that each held part of what they need would deadlock."""
        starved = self._ledger.grant.refused and self._waiting and not self._running
        self._starved_polls = self._starved_polls + polled if starved else 0
        return self._starved_polls % (HOLD_POLLS + RELEASE_POLLS) >= HOLD_POLLS

    def _expected_bytes(self, shrink: bool) -> int:
        """Memory to hold beyond what is mapped, so that no request waits for the pool to grow."""
        geometry, max_tokens = self._ledger.geometry, self.lookahead_tokens
        size, tokens = 0, 0
        for request in islice(self._waiting, min(self._max_num_seqs - len(self._running) + 1, MAX_LOOKAHEAD_REQUESTS)):
            count = min(request.committed_length, max_tokens - tokens)
            size += geometry.bytes_for(round_up(count + LOOKAHEAD_STEPS, geometry.tile))
            size += geometry.state_bytes  # for the snapshot at its prompt's end
            tokens += count
            if tokens == max_tokens:
                break
        if self._running and self._ledger.eager_tokens and not shrink:
            size = max(size, geometry.bytes_for(self._max_budget))
        return size + self.growth
