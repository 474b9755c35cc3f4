"""How much memory a step asks the workers to hold, and how much it gives back."""

from collections.abc import Collection
from itertools import islice

from vattn.kvmem.geometry import round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.plan import Plan
from vattn.runtime.scheduling.queue import Waiting
from vattn.runtime.scheduling.request import Request

HORIZON = 4  # steps of growth to ask memory for: a grant takes two to come, and pages are mapped one early
FORESEEN = 256  # waiting requests, at most, that memory is asked for
SHED_BYTES = 1 << 30  # given back in one step, so that a new request never waits long behind it
PATIENCE, RESPITE = 20, 3  # polls for which a starved engine holds what memory it has, and then leaves it to others


class Demand:
    def __init__(self, ledger: Ledger, running: Collection[Request], waiting: Waiting, seqs: int, budget: int) -> None:
        """`seqs` and `budget` are the most requests and tokens in a step."""
        self._ledger, self._running, self._waiting, self._seqs, self._budget = ledger, running, waiting, seqs, budget
        self._starved_polls = 0
        self.growth = 0  # bytes that the requests in this step will soon want

    def commit(self, shed: bool, polled: bool) -> Plan:
        """Close the step's plan. `shed` gives idle pages back to the device."""
        ledger = self._ledger
        if self._gives_way(polled):
            plan = ledger.commit(0, SHED_BYTES)
            ledger.grant.waive(plan.step)
        else:
            plan = ledger.commit(self._expected_bytes(shed), SHED_BYTES if shed else 0)
        self.growth = 0
        return plan

    def evicted_soon(self, shed: bool) -> int:
        """Bytes of the cache that may have to go within the horizon."""
        ledger = self._ledger
        size = ledger.table.mapped_bytes + HORIZON * self._budget * ledger.geometry.token_bytes - ledger.grant.limit
        return max(size, SHED_BYTES if shed else 0)

    def _gives_way(self, polled: bool) -> bool:
        """Two engines that each held part of what they need would wait for each other for ever."""
        starved = self._ledger.grant.refused and self._waiting and not self._running
        self._starved_polls = self._starved_polls + polled if starved else 0
        return self._starved_polls % (PATIENCE + RESPITE) >= PATIENCE

    def _expected_bytes(self, frugal: bool) -> int:
        """Memory to hold beyond what is mapped, so that no request waits for the pool to grow."""
        geometry, budget = self._ledger.geometry, self._budget
        size, tokens = 0, 0
        for request in islice(self._waiting, min(self._seqs - len(self._running) + 1, FORESEEN)):
            count = min(len(request.tokens), HORIZON * budget - tokens)
            size, tokens = size + geometry.bytes_for(round_up(count + HORIZON, geometry.tile)), tokens + count
            if tokens == HORIZON * budget:
                break
        if self._running and self._ledger.eager_tokens and not frugal:
            size = max(size, geometry.bytes_for(budget))
        return size + self.growth
