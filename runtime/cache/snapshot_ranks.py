"""The order in which cached slots are evicted, for models that take snapshots.

A slot's worth is the number of tokens that a hit on it saves, divided by its size. A slot is *superseded*, and evicted
first, once its conversation has a later snapshot or has continued with other tokens. That matters, since each turn
leaves two states behind, and one state takes as much memory as the K and V of thousands of tokens.
"""

from collections.abc import Iterator

from vattn.kvmem.ledger import Ledger
from vattn.runtime.cache.keys import TOKEN_BYTES, key_size
from vattn.runtime.cache.prefix_index import PrefixIndex


class SnapshotRanks:
    def __init__(self, ledger: Ledger, index: PrefixIndex) -> None:
        self._ledger, self._index = ledger, index
        self._state_tokens = ledger.geometry.state_bytes / ledger.geometry.token_bytes
        # Both are by reqId. An entry may outlive its slot's tokens, and is replaced when the slot gets others.
        self._rests: dict[int, bytes] = {}  # the rest of a snapshot's prompt; empty for a branch point
        self.superseded: set[int] = set()

    def snapshots_of(self, key: bytes) -> Iterator[tuple[int, int]]:
        """Those of the key's prefixes, the key included, as (reqId, length). The longest comes first."""
        ledger = self._ledger
        for req_id, length in self._index.prefixes_of(key):
            if ledger.is_snapshot(req_id) and ledger.slots[req_id].cached == length:
                yield req_id, length

    def add_snapshot(self, req_id: int, rest_of_prompt: bytes) -> None:
        self._rests[req_id] = rest_of_prompt
        if rest_of_prompt:
            self._supersede_earlier_turns(req_id)
        self.rank(req_id)

    def hit(self, req_id: int) -> None:
        """A request has branched from this slot."""
        if req_id in self.superseded and self._ledger.is_snapshot(req_id):  # a second conversation goes on from it
            self._rests[req_id] = b""
        self.rank(req_id)

    def rank(self, req_id: int) -> None:
        """Put a slot in the order as if it had just been used. Plain K and V are worth 1."""
        self.superseded.discard(req_id)
        if length := self._ledger.slots[req_id].cached:
            before = self.snapshots_of(self._index.key(req_id)[: key_size(length - 1)])
            saved = length - next((each for other, each in before if other not in self.superseded), 0)
            self._ledger.rank(req_id, saved / (saved + self._state_tokens))

    def _supersede_earlier_turns(self, snapshot: int) -> None:
        """Supersede the snapshots at the ends of this conversation's earlier prompts.

        If the conversation did not continue with the rest of such a prompt, the slots with its replies go too.
        """
        key, thought_is_kept = self._index.key(snapshot), False
        for req_id, length in reversed(list(self.snapshots_of(key))):
            if req_id == snapshot or req_id in self.superseded or not (rest := self._rests[req_id]):
                continue
            goes_on = key.startswith(rest, key_size(length))
            if goes_on and len(rest) > TOKEN_BYTES and not thought_is_kept:
                # A chat template keeps the model's reasoning while it calls tools, and drops all of it at the user's
                # next message. That prompt will resume from before the first reasoning, so this snapshot stays.
                thought_is_kept = True
                self.rank(req_id)
                continue
            self.supersede(req_id)
            if not goes_on:
                for other in self._index.extensions_of(key[: key_size(length)] + rest):
                    self.supersede(other)

    def supersede(self, req_id: int) -> None:
        if self._ledger.slots[req_id].cached:
            self.superseded.add(req_id)
            self._ledger.rank(req_id, 0)
