"""Keeps large requests and calls from holding up small ones, when memory is short or every sequence is taken.

The queue gives the order of admission. This module has the two exceptions to it. A request may overtake one
that waits for memory, if it fits beside it (backfilling). And a small or urgent call may preempt a larger one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Reversible

from vattn.kvmem.ledger import Ledger
from vattn.runtime.scheduling.request import Request, RequestGroup

HEADROOM_TOKENS = 32  # a request is admitted only if each running one still has room to grow by this many
BACKFILL_SHARE = 1 / 8  # of the pool: the most that the backfilled requests may hold together
SHORT_PROMPT_TOKENS = 256  # if such a prompt finds that share used up, it may preempt as if memory were short


class Fairness:
    def __init__(self, ledger: Ledger, running: Reversible[Request]) -> None:
        self._ledger, self._running = ledger, running
        self._backfilled: set[Request] = set()  # those of the running requests that overtook a blocked one
        # These three describe the last round of admissions.
        self.blocked: Request | None = None  # the first request that could not start for lack of memory
        self._backfill_tokens: int | None = None  # how long a request may be to overtake it, once that is worked out
        self._shortfalls: dict[Request, int] = {}  # the bytes that waiting requests lacked

    def preemptions(
        self, candidates: Iterable[Request], free_sequences: int
    ) -> Iterator[tuple[Request, list[Request]]]:
        """Waiting requests that lack a sequence or memory, each with the running ones that must make room for it."""
        shortfalls = self._shortfalls
        if free_sequences and not shortfalls:
            return
        held = Counter(request.group for request in self._running)
        largest, preempted = _largest(held), set[Request]()
        for request in candidates:
            if (free_sequences and request not in shortfalls) or request.has_tokens_in_flight:
                continue
            if not (largest and (most := _preemptible(largest, held[largest], request.group))):
                continue
            newest = [each for each in reversed(self._running) if each.group is largest and each not in preempted]
            if victims := self._victims(request, newest[:most], shortfalls.get(request, 0)):
                preempted.update(victims)
                held[largest] -= len(victims)
                largest = _largest(held)
                yield request, victims

    def start_round(self) -> None:
        """Forget what the last step's admissions found."""
        self.blocked, self._shortfalls = None, {}

    def block(self, request: Request, shortfall: int = 0) -> None:
        """The request cannot start in this step. The first such request keeps its claim on the memory that it needs."""
        if shortfall:
            self._shortfalls[request] = shortfall
        if not self.blocked:
            self.blocked, self._backfill_tokens = request, None

    def may_start(self, request: Request) -> bool:
        """Whether it may overtake the blocked request, if there is one.

        All that overtake must together fit beside that one, so it starts at the latest when those before it have ended.
        """
        if not self.blocked:
            return True
        if request.group.priority > self.blocked.group.priority:
            return False
        if self._backfill_tokens is None:
            pool, geometry = self._ledger.grant.reachable_bytes, self._ledger.geometry
            held = sum(geometry.peak_bytes(each.committed_length + geometry.tile) for each in self._backfilled)
            beside = pool - geometry.peak_bytes(self.blocked.committed_length + geometry.tile)
            room = min(int(pool * BACKFILL_SHARE), beside) - held - geometry.state_bytes
            self._backfill_tokens = room // max(geometry.token_bytes, 1)  # An encoder caches nothing.
        if self._backfill_tokens < request.committed_length <= SHORT_PROMPT_TOKENS:
            self._shortfalls[request] = 1  # any one victim lets it go first
        return request.committed_length <= self._backfill_tokens

    def admitted(self, request: Request) -> None:
        if self.blocked:
            self._backfilled.add(request)
            self._backfill_tokens = None

    def released(self, request: Request) -> None:
        self._backfilled.discard(request)

    def _victims(self, request: Request, preemptible: list[Request], shortfall: int) -> list[Request]:
        """As few as give the request a sequence and the memory that it lacks. None, if all of them would not."""
        if preemptible[0].group.priority > request.group.priority:
            return preemptible[:1]  # one a step, of any call, until the urgent request fits
        ledger, token_bytes = self._ledger, max(self._ledger.geometry.token_bytes, 1)
        victim_tokens = (ledger.exclusive_bytes(preemptible[0].req_id) - ledger.geometry.state_bytes) // token_bytes
        if shortfall and request.committed_length > max(victim_tokens, SHORT_PROMPT_TOKENS):
            return []  # it is no smaller than what it would displace
        for count, victim in enumerate(preemptible, 1):
            shortfall -= ledger.exclusive_bytes(victim.req_id) + HEADROOM_TOKENS * token_bytes
            if shortfall <= 0:
                return preemptible[:count]
        return []


def _largest(held: Counter[RequestGroup]) -> RequestGroup | None:
    """The call with the worst priority, and then with the most running requests."""
    return max(+held, key=lambda call: (call.priority, held[call]), default=None)


def _preemptible(running: RequestGroup, held: int, waiting: RequestGroup) -> int:
    """How many of its `held` sequences a running call may lose to a waiting one.

    At one priority it keeps twice as many as the waiting call has requests, or one against a single request. So it
    always makes progress, and calls of similar sizes, such as a trainer's rollouts, never preempt each other.
    """
    if running.priority != waiting.priority:
        return held if running.priority > waiting.priority else 0
    return max(held - (1 if waiting.size == 1 else 2 * waiting.size), 0)
