"""Decides where to take snapshots, for models that cannot resume at just any cached token.

A recurrent state holds only its latest position, and a sliding window only its last tokens. So such a prefix is a hit
only where a snapshot kept them. A snapshot is an idle slot, which the ledger branches off a running request. It is
taken near a prompt's end, where a prompt leaves the tokens of an earlier one, and now and then in a long prompt. A
request's own slot keeps its end.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vattn.kvmem.geometry import MAX_DISCARDED_TOKENS
from vattn.kvmem.ledger import Ledger
from vattn.runtime.cache.host_blocks import HostBlocks
from vattn.runtime.cache.keys import key_size
from vattn.runtime.cache.prefix_index import PrefixIndex
from vattn.runtime.cache.snapshot_ranks import SnapshotRanks

MIN_SAVED_TOKENS = 16  # a snapshot that would save fewer is not taken
# A long prompt gets a snapshot between two chunks once its K and V have grown by INTERVAL_IN_STATES times the size of a
# state, and by at least MIN_INTERVAL tokens.
INTERVAL_IN_STATES, MIN_INTERVAL = 3, 2048


class _Planned(NamedTuple):
    position: int
    key: bytes
    rest_of_prompt: bytes  # the tokens after it; empty for a branch point


class Snapshots:
    def __init__(
        self, ledger: Ledger, index: PrefixIndex, host: HostBlocks | None, on_taken: Callable[[int, int, int], None]
    ) -> None:
        """`on_taken` gets each snapshot's reqId, that of its source, and its position."""
        self._ledger, self._index, self._host, self._on_taken = ledger, index, host, on_taken
        self._has_states = ledger.table.has_states
        self._window = min((group.window for group in ledger.geometry.groups if group.window), default=0)
        self._interval = max(
            INTERVAL_IN_STATES * ledger.geometry.state_bytes // ledger.geometry.token_bytes, MIN_INTERVAL
        )
        self._last_position: dict[int, int] = {}  # by a running request's reqId: of its last snapshot, or of its hit
        self._planned: dict[int, list[_Planned]] = {}  # by a running request's reqId, in order
        self.ranks = SnapshotRanks(ledger, index)

    def planned_prefixes(self, key: bytes) -> Iterator[tuple[int, int]]:
        """The snapshots that running requests will take of this key's tokens, as (reqId, position)."""
        for req_id, planned in self._planned.items():
            yield from ((req_id, each.position) for each in planned if key.startswith(each.key))

    def plan(self, req_id: int, key: bytes, cached: int, branch_points: Iterable[int], prompt_end: int) -> None:
        """Plan a request's snapshots when it is admitted with `cached` tokens.

        A branch point is a position at which its prompt begins to differ from another's.
        """
        # The earliest position that can still get a snapshot. The state or the window has moved past those before it.
        first = cached + 1 if self._has_states else cached - MAX_DISCARDED_TOKENS
        planned: list[_Planned] = []
        for position in sorted(each for each in branch_points if first <= each < prompt_end):
            prefix = key[: key_size(position)]
            earlier = [each.position for each in planned] + [length for _, length in self.ranks.snapshots_of(prefix)]
            if position - max(earlier, default=0) >= MIN_SAVED_TOKENS:
                planned.append(_Planned(position, prefix, b""))
        if prompt_end >= max(first, MIN_SAVED_TOKENS):
            planned.append(_Planned(prompt_end, key[: key_size(prompt_end)], key[key_size(prompt_end) :]))
        if planned:
            self._planned[req_id], self._last_position[req_id] = planned, cached

    def chunk_end(self, req_id: int, start: int, end: int) -> int:
        """Where a chunk must end instead, since a state can be copied only between steps."""
        planned = self._planned.get(req_id, ()) if self._has_states else ()
        return min(end, next((each.position for each in planned if each.position > start), end))

    def take_due(self, req_id: int, computed: int) -> bool:
        """Take the planned snapshots whose positions the request's next step would overwrite or unmap.

        It returns False if the request must wait a step for memory. A snapshot that can get no room is given up.
        """
        if not (planned := self._planned.get(req_id)):
            return True
        sparse = range(self._last_position[req_id] + self._interval, planned[0].position - self._interval // 4)
        if self._has_states and computed in sparse:
            planned.insert(0, _Planned(computed, planned[0].key[: key_size(computed)], b""))
        while planned and self._is_due(planned[0], computed):
            if not self._take(req_id, planned[0]):
                return False
            self._last_position[req_id] = planned.pop(0).position
        if not planned:
            del self._planned[req_id]
        return True

    def skip_to(self, req_id: int, position: int) -> None:
        """Give up the snapshots before `position`, since the request's state will jump there."""
        if planned := [each for each in self._planned.pop(req_id, ()) if each.position >= position]:
            self._planned[req_id], self._last_position[req_id] = planned, position

    def cancel(self, req_id: int) -> None:
        self._planned.pop(req_id, None)

    def cancel_all(self) -> None:
        self._planned.clear()

    def _is_due(self, planned: _Planned, computed: int) -> bool:
        if self._has_states or not planned.rest_of_prompt:
            return computed >= planned.position
        # Until the window moves on, the request's own slot serves as well. A short reply ends before that.
        return computed - MAX_DISCARDED_TOKENS > max(planned.position, self._window)

    def _take(self, req_id: int, planned: _Planned) -> bool:
        position, key, rest_of_prompt = planned
        if any(length == position for _, length in self.ranks.snapshots_of(key)):
            return True
        if (snapshot := self._ledger.snapshot(req_id, position)) is None:
            return not self._ledger.must_wait
        if self._host:
            self._host.slot_reused(snapshot)
        self._index.put(snapshot, key)
        self._on_taken(snapshot, req_id, position)
        self.ranks.add_snapshot(snapshot, rest_of_prompt)
        return True
