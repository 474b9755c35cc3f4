"""Gives requests their slots, starting each from as much cached prefix as there is."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vattn.kvmem.geometry import SPARED_TOKENS
from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import Step, Transfer
from vattn.runtime.cache.host_blocks import HostBlocks
from vattn.runtime.cache.prefix_index import PrefixGroups, PrefixIndex
from vattn.runtime.scheduling.request import Request

WORTH_WAITING = 16  # tokens; a request waits for a running one to compute this many more that they share


class Match(NamedTuple):
    source: int | None = None
    tokens: int = 0
    better_soon: bool = False
    restores: Sequence[Transfer] = ()  # the tokens after those that are in host memory

    @property
    def computed(self) -> int:
        return self.restores[-1].end if self.restores else self.tokens


class Slots:
    def __init__(self, ledger: Ledger, prefix_caching: bool, host: HostBlocks | None = None) -> None:
        self._ledger, self._caching = ledger, prefix_caching
        self._index = PrefixIndex()
        self._owners: dict[int, Request] = {}
        self._stale: set[int] = set()  # running when the cache was reset, so never to be cached
        self._host = host if prefix_caching else None
        self._restoring: dict[Request, int] = {}  # tokens that come back in the coming step
        self.groups = PrefixGroups()

    def match(self, request: Request, scheduled: Mapping[Request, int]) -> Match:
        """`scheduled` has the tokens of the coming step, which are not there yet when a prefix is copied."""
        ledger = self._ledger
        self._note_evictions()
        if not self._caching or not request.reusable:
            return Match()
        best, hoped = (0, False, -1), 0
        key = request.key(request.reusable)
        for req_id, tokens in self._index.matches(key).items():
            if not ledger.reusable(req_id, tokens):
                continue
            hoped = max(hoped, tokens)
            if owner := self._owners.get(req_id):
                there = owner.computed - scheduled.get(owner, 0) - self._restoring.get(owner, 0)
                if there >= tokens or ledger.reusable(req_id, there):
                    best = max(best, (min(tokens, there), False, req_id))
            else:
                best = max(best, (tokens, ledger.slots[req_id].cached - tokens <= SPARED_TOKENS, req_id))
        tokens, _, source = best
        restores = self._host.find(key, tokens) if self._host else ()
        return Match(source if tokens else None, tokens, hoped - tokens >= WORTH_WAITING, restores)

    def take(self, request: Request, match: Match, tokens: int, known: int, step: Step) -> bool:
        req_id = self._ledger.take(tokens, known, match.source, match.tokens)
        if req_id is None:
            return False
        request.req_id, request.computed = req_id, match.computed
        self._owners[req_id] = request
        if self._caching:
            key = request.key()
            self._index.put(req_id, key)
            self.groups.put(req_id, key)
        if self._host:
            self._host.taken(req_id)
            self._restoring[request] = match.computed - match.tokens
            for restore in match.restores:
                restore.req_id = req_id
            step.restores.extend(match.restores)
        return True

    def save(self, step: Step, size: int, slots: int, tokens: int) -> None:
        """After admissions: copy out up to `tokens` of those that `size` bytes and `slots` slots would cost."""
        if not self._host:
            return
        self._restoring.clear()
        self._note_evictions()
        for req_id, first in self._ledger.endangered(size, slots):
            if self._ledger.has_slid(req_id):  # a block holds every layer, and is of no use without those before it
                continue
            if end := self._host.save(step, req_id, self._index.key(req_id), first, tokens):
                self._ledger.pin(req_id, end)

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
        if self._host:
            self._host.clear()

    def _note_evictions(self) -> None:
        for req_id in self._ledger.forgetful - self._owners.keys():
            self._index.truncate(req_id, self._ledger.slots[req_id].cached)
        self._ledger.forgetful.clear()
