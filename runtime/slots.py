"""Gives requests their slots, starting each from as much cached prefix as there is."""

from collections.abc import Mapping
from typing import NamedTuple

from vattn.kvmem.ledger import SPARED_TOKENS, Ledger
from vattn.runtime.prefix import PrefixGroups, PrefixIndex
from vattn.runtime.request import Request

WORTH_WAITING = 16  # tokens; a request waits for a running one to compute this many more that they share


class Match(NamedTuple):
    source: int | None = None
    tokens: int = 0
    better_soon: bool = False


class Slots:
    def __init__(self, ledger: Ledger, prefix_caching: bool) -> None:
        self._ledger, self._caching = ledger, prefix_caching
        self._index = PrefixIndex()
        self._owners: dict[int, Request] = {}
        self._stale: set[int] = set()  # running when the cache was reset, so never to be cached
        self.groups = PrefixGroups()

    def match(self, request: Request, scheduled: Mapping[Request, int]) -> Match:
        """`scheduled` has the tokens of the coming step, which are not there yet when a prefix is copied."""
        ledger = self._ledger
        for req_id in ledger.forgetful - self._owners.keys():
            self._index.truncate(req_id, ledger.slots[req_id].cached)
        ledger.forgetful.clear()
        if not self._caching or not request.reusable:
            return Match()
        best, hoped = (0, False, -1), 0
        for req_id, tokens in self._index.matches(request.key(request.reusable)).items():
            if not ledger.reusable(req_id, tokens):
                continue
            hoped = max(hoped, tokens)
            if owner := self._owners.get(req_id):
                best = max(best, (min(tokens, owner.computed - scheduled.get(owner, 0)), False, req_id))
            else:
                best = max(best, (tokens, ledger.slots[req_id].cached - tokens <= SPARED_TOKENS, req_id))
        tokens, _, source = best
        return Match(source if tokens else None, tokens, hoped - tokens >= WORTH_WAITING)

    def take(self, request: Request, match: Match, tokens: int, known: int) -> bool:
        req_id = self._ledger.take(tokens, known, match.source, match.tokens)
        if req_id is None:
            return False
        request.req_id, request.computed = req_id, match.tokens
        self._owners[req_id] = request
        if self._caching:
            key = request.key()
            self._index.put(req_id, key)
            self.groups.put(req_id, key)
        return True

    def release(self, request: Request) -> None:
        req_id, request.req_id = request.req_id, -1
        cached = min(request.computed, len(request.tokens)) if self._caching and req_id not in self._stale else 0
        del self._owners[req_id]
        self._stale.discard(req_id)
        self._ledger.free(req_id, cached)
        self._index.put(req_id, request.key(self._ledger.slots[req_id].cached))
        self.groups.remove(req_id)

    def reset(self) -> None:
        """Nothing that was computed so far will be reused."""
        self._index, self._stale = PrefixIndex(), set(self._owners)
        for slot in self._ledger.slots:
            if slot.cached:
                self._ledger.forget(slot.req_id)
