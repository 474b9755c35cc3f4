"""Gives requests their slots, starting each from the longest cached prefix of its tokens.

A finished request's slot stays mapped and in the index, so the idle slots are the prefix cache.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from vattn.kvmem.geometry import MAX_DISCARDED_TOKENS
from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import Step, Transfer
from vattn.runtime.cache.host_blocks import HostBlocks
from vattn.runtime.cache.keys import common_prefix_length
from vattn.runtime.cache.prefix_index import PrefixIndex
from vattn.runtime.cache.shared_prefixes import SharedPrefixes
from vattn.runtime.cache.snapshots import Snapshots

MIN_TOKENS_TO_WAIT_FOR = 16  # a request waits if a running one is about to compute this many more of its tokens


class SlotOwner(Protocol):
    """What the cache needs of a request. `scheduling.request.Request` explains each."""

    req_id: int
    num_computed_tokens: int
    snapshot_position: int
    output_is_dropped: bool

    @property
    def num_valid_tokens(self) -> int: ...

    @property
    def max_cached_tokens(self) -> int: ...

    def cache_key(self, length: int | None = None) -> bytes: ...


class PrefixMatch(NamedTuple):
    source: int | None = None  # the reqId of the slot that has the prefix
    tokens: int = 0  # the prefix's length in that slot
    wait_for_longer_prefix: bool = False  # a running request is computing a much longer one
    restores: Sequence[Transfer] = ()  # they bring the tokens after those from host memory
    branch_point: int = 0  # where the request leaves the tokens of another, if a snapshot there might serve a third

    @property
    def num_cached_tokens(self) -> int:
        return self.restores[-1].end if self.restores else self.tokens


class Slots:
    def __init__(
        self, ledger: Ledger, prefix_caching: bool, host: HostBlocks | None = None, reads_next_token: bool = False
    ) -> None:
        """With `reads_next_token`, a drafter's K and V at a position also depend on the token after it."""
        self._lookahead = int(reads_next_token)
        self._ledger, self._caching = ledger, prefix_caching
        self._index = PrefixIndex()
        self._owners: dict[int, SlotOwner] = {}  # by reqId
        self._stale: set[int] = set()  # reqIds that were running when the cache was reset; they are never cached
        self._host = host if prefix_caching else None
        self._restoring: dict[int, int] = {}  # by reqId: tokens that the coming step restores from host memory
        self.shared_prefixes = SharedPrefixes()
        # By reqId: for how many of its first tokens a draft model has computed K and V too. See `CatchUps`.
        self.draft_model_tokens = [0] * len(ledger.slots)
        self._has_states = ledger.table.has_states
        needs_snapshots = self._has_states or any(group.window for group in ledger.geometry.groups)
        self.snapshots = None
        if needs_snapshots and prefix_caching:
            self.snapshots = Snapshots(ledger, self._index, self._host, self._inherit)

    def match(self, request: SlotOwner, scheduled: Mapping[int, int]) -> PrefixMatch:
        """The best prefix for the request.

        `scheduled` has each reqId's tokens in the coming step. A prefix is copied before that step computes them.
        """
        ledger = self._ledger
        self._drop_evicted_tokens()
        if not self._caching or not request.max_cached_tokens:
            return PrefixMatch()
        # The longest prefix wins, and then a slot that the request can continue in without a copy.
        best, longest_in_progress = (0, False, -1), 0
        key = request.cache_key(request.max_cached_tokens)
        matches = self._index.matches(key)
        candidates = list(matches.items())
        if self.snapshots:
            planned = list(self.snapshots.planned_prefixes(key))
            longest_in_progress = max((position for _, position in planned), default=0)
            candidates += [*self._index.prefixes_of(key), *planned]
        if self._lookahead and not self._has_states:  # a state cannot go back; see `plan_snapshots`
            candidates = [(req_id, tokens - 1) for req_id, tokens in candidates if tokens > 1]
        for req_id, tokens in candidates:
            if not ledger.reusable(req_id, tokens):
                continue
            longest_in_progress = max(longest_in_progress, tokens)
            if owner := self._owners.get(req_id):
                ready = owner.num_computed_tokens - scheduled.get(req_id, 0) - self._restoring.get(req_id, 0)
                if ready >= tokens or ledger.reusable(req_id, ready):
                    best = max(best, (min(tokens, ready), False, req_id))
            else:
                best = max(best, (tokens, ledger.slots[req_id].cached - tokens <= MAX_DISCARDED_TOKENS, req_id))
        tokens, _, source = best if best[0] >= ledger.min_prefix_tokens else (0, False, -1)
        restores = self._host.find(key, tokens) if self._host else ()
        branch_point = max(matches.values(), default=0) if self.snapshots else 0
        if best[1] and 0 <= branch_point - tokens <= self._lookahead:  # it only goes on where an idle slot ends
            branch_point = 0
        wait = longest_in_progress - tokens >= MIN_TOKENS_TO_WAIT_FOR
        return PrefixMatch(source if tokens else None, tokens, wait, restores, branch_point)

    def take(self, request: SlotOwner, match: PrefixMatch, tokens: int, length: int, step: Step) -> bool:
        """Give the request a slot with `tokens` tokens mapped, of its `length`. False if there is no room."""
        req_id = self._ledger.take(tokens, length, match.source, match.tokens)
        if req_id is None:
            return False
        request.req_id, request.num_computed_tokens = req_id, match.num_cached_tokens
        self._owners[req_id] = request
        self._inherit(req_id, match.source, match.tokens)
        if self._caching:
            key = request.cache_key()
            self._index.put(req_id, key)
            self.shared_prefixes.put(req_id, key)
        if self._host:
            self._host.slot_reused(req_id)
            self._restoring[req_id] = match.num_cached_tokens - match.tokens
            for restore in match.restores:
                restore.req_id = req_id
            step.restores.extend(match.restores)
        return True

    def plan_snapshots(self, request: SlotOwner, match: PrefixMatch, following: SlotOwner | None) -> None:
        """For a request that has just taken its slot. `following` is next in the queue, and may share a prefix."""
        assert self.snapshots
        if match.source is not None and match.source != request.req_id:
            self.snapshots.ranks.hit(match.source)
        key = self._index.key(request.req_id)
        branch_points = {match.branch_point, common_prefix_length(key, following.cache_key()) if following else 0}
        if self._lookahead and self._has_states:  # so that the token after a snapshot is shared too
            branch_points = {point - 1 for point in branch_points}
        self.snapshots.plan(request.req_id, key, match.num_cached_tokens, branch_points, request.snapshot_position)

    def offload(self, step: Step, size: int, slots: int, max_tokens: int) -> None:
        """Have the step save the cached tokens that freeing `size` bytes and `slots` slots would evict.

        Call it after the step's admissions.
        """
        if not self._host:
            return
        self._restoring.clear()
        self._drop_evicted_tokens()
        for req_id, first in self._ledger.eviction_candidates(size, slots):
            if self._ledger.has_slid(req_id):  # a block holds every layer, and is useless without those before it
                continue
            if self.snapshots and req_id in self.snapshots.ranks.superseded:
                continue
            if end := self._host.save(step, req_id, self._index.key(req_id), first, max_tokens):
                self._ledger.pin(req_id, end)

    def release(self, request: SlotOwner, preempted: bool) -> None:
        req_id, request.req_id = request.req_id, -1
        cached = request.num_valid_tokens if self._caching and req_id not in self._stale else 0
        if self._has_states and request.num_computed_tokens > cached:  # its state has seen a token that we have not
            cached = 0
        del self._owners[req_id]
        self._stale.discard(req_id)
        self._ledger.free(req_id, cached)
        self._index.put(req_id, request.cache_key(self._ledger.slots[req_id].cached))
        self.shared_prefixes.remove(req_id)
        if self.snapshots:
            self.snapshots.cancel(req_id)
            self.snapshots.ranks.rank(req_id)
            if request.output_is_dropped and not preempted:
                self.snapshots.ranks.supersede(req_id)

    def contents(self) -> Iterator[tuple[int, bytes]]:
        """Each slot's reqId, and the key of the tokens that it holds once the steps in flight end."""
        self._drop_evicted_tokens()
        yield from ((slot.req_id, self._index.key(slot.req_id)) for slot in self._ledger.slots if slot.cached)
        for req_id, owner in self._owners.items():
            has_run_ahead = self._has_states and owner.num_computed_tokens > owner.num_valid_tokens
            if self._caching and req_id not in self._stale and not has_run_ahead:
                yield req_id, owner.cache_key(owner.num_valid_tokens)

    def adopt(self, keys: Mapping[int, bytes]) -> None:
        """Index idle slots that the ledger has restored with their tokens."""
        for req_id, key in keys.items():
            self._index.put(req_id, key)
            self.draft_model_tokens[req_id] = 0

    def reset(self) -> None:
        """Make sure that nothing that was computed so far is reused."""
        self._index.clear()
        self._stale = set(self._owners)
        if self.snapshots:
            self.snapshots.cancel_all()
        for slot in self._ledger.slots:
            if slot.cached:
                self._ledger.forget(slot.req_id)
        if self._host:
            self._host.clear()

    def _inherit(self, req_id: int, source: int | None, tokens: int) -> None:
        """A slot begins with the first `tokens` of another, or of its own last request."""
        self.draft_model_tokens[req_id] = 0 if source is None else min(self.draft_model_tokens[source], tokens)

    def _drop_evicted_tokens(self) -> None:
        """Bring the index up to date with the idle slots that the ledger has taken pages from."""
        for req_id in self._ledger.truncated_req_ids - self._owners.keys():
            self._index.truncate(req_id, self._ledger.slots[req_id].cached)
        self._ledger.truncated_req_ids.clear()
