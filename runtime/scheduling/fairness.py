"""Keeps a large call from holding up the small ones, when every sequence is taken or memory is short."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Reversible

from vattn.kvmem.ledger import Ledger
from vattn.runtime.scheduling.request import Request

BACKFILL_SHARE = 1 / 8  # of the pool: the most that requests may hold together which passed one that waits for memory


def preemptions_for(
    candidates: Iterable[Request],
    running: Reversible[Request],
    free_sequences: int,
    short_of_memory: Collection[Request],
) -> Iterator[tuple[Request, Request]]:
    """Pairs of a waiting request and the running one that must make room for it.

    The victim is the newest request of the call that has the worst priority, and then the most sequences. That call
    must have a worse priority than the waiting request's, or hold more sequences than that one's call has requests in
    all. So calls of one size never preempt each other, and a call always keeps a sequence against its equals.
    """
    held = Counter(request.call for request in running)
    victims: set[Request] = set()
    largest = None
    for request in candidates:
        if free_sequences and request not in short_of_memory:
            free_sequences -= 1
            continue
        largest = largest or max(+held, key=lambda call: (call.priority, held[call]), default=None)
        if not largest or (largest.priority, held[largest]) <= (request.call.priority, request.call.size):
            continue
        victim = next(each for each in reversed(running) if each.call is largest and each not in victims)
        frees_too_little = request in short_of_memory and request.committed_length > victim.committed_length
        if frees_too_little and largest.priority == request.call.priority:
            continue
        victims.add(victim)
        held[largest] -= 1
        largest = None
        yield request, victim


def backfill_tokens(ledger: Ledger, blocked_bytes: int, backfilled: Iterable[Request]) -> int:
    """How long a request may be, to pass one that waits for `blocked_bytes` of memory.

    Those that pass must together fit beside it, so it runs at the latest when the requests before it have ended.
    """
    pool, geometry = ledger.grant.limit, ledger.geometry
    held = sum(geometry.peak_bytes(request.committed_length + geometry.tile) for request in backfilled)
    return (min(int(pool * BACKFILL_SHARE), pool - blocked_bytes) - held) // geometry.token_bytes
