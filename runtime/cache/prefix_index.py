"""Finds slots by the tokens that they hold, exact to the token.

Keys are kept in sorted order, where the longest common prefix of a new key is with one of its two neighbours.
"""

import bisect
from itertools import pairwise

import numpy as np

from vattn.runtime.scheduling.request import SALT_BYTES

TOKEN_BYTES = 4


def common_tokens(a: bytes, b: bytes) -> int:
    if a[: SALT_BYTES + TOKEN_BYTES] != b[: SALT_BYTES + TOKEN_BYTES]:
        return 0
    count = (min(len(a), len(b)) - SALT_BYTES) // TOKEN_BYTES
    differs = np.frombuffer(a, np.int32, count, SALT_BYTES) != np.frombuffer(b, np.int32, count, SALT_BYTES)
    first = int(differs.argmax())
    return first if differs[first] else count


class PrefixIndex:
    def __init__(self) -> None:
        self._keys: dict[int, bytes] = {}
        self._sorted: list[tuple[bytes, int]] = []

    def put(self, req_id: int, key: bytes) -> None:
        self.remove(req_id)
        if len(key) > SALT_BYTES:
            self._keys[req_id] = key
            bisect.insort(self._sorted, (key, req_id))

    def remove(self, req_id: int) -> None:
        if req_id in self._keys:
            del self._sorted[bisect.bisect_left(self._sorted, (self._keys.pop(req_id), req_id))]

    def key(self, req_id: int) -> bytes:
        return self._keys.get(req_id, b"")

    def truncate(self, req_id: int, tokens: int) -> None:
        key, size = self.key(req_id), SALT_BYTES + tokens * TOKEN_BYTES
        if len(key) > size:
            self.put(req_id, key[:size])

    def matches(self, key: bytes) -> dict[int, int]:
        """Common tokens by reqId, for a few slots. Among them are the best, and the best that ends where it matches."""
        at = bisect.bisect_left(self._sorted, (key, -1))
        found = {req_id: common_tokens(key, other) for other, req_id in self._sorted[max(at - 1, 0) : at + 1]}
        best = max(found.values(), default=0)
        if best:
            _, req_id = self._sorted[bisect.bisect_left(self._sorted, (key[: SALT_BYTES + best * TOKEN_BYTES], -1))]
            found[req_id] = best
        return {req_id: tokens for req_id, tokens in found.items() if tokens}


class PrefixGroups(PrefixIndex):
    """Of the running requests: which should read a prefix together."""

    SHORTEST = 256  # a shorter prefix is not worth a piece of work of its own

    def __init__(self) -> None:
        super().__init__()
        self._common: dict[tuple[bytes, bytes], int] = {}
        self._stale = False

    def put(self, req_id: int, key: bytes) -> None:
        if len(key) >= SALT_BYTES + self.SHORTEST * TOKEN_BYTES:
            super().put(req_id, key)
            self._stale |= self._has_kin(req_id)

    def remove(self, req_id: int) -> None:
        self._stale |= req_id in self._keys and self._has_kin(req_id)
        super().remove(req_id)

    def changed(self) -> list[tuple[int, list[int]]] | None:
        """(length, reqIds) for each group, if they may have changed since the last call."""
        if not self._stale:
            return None
        pairs = list(pairwise(key for key, _ in self._sorted))
        self._common = {pair: self._common[pair] if pair in self._common else common_tokens(*pair) for pair in pairs}
        ranges = _best_ranges([self._common[pair] for pair in pairs], self.SHORTEST)
        groups = [(length, [req_id for _, req_id in self._sorted[first:end]]) for length, first, end in ranges]
        self._stale = False
        return groups

    def _has_kin(self, req_id: int) -> bool:
        key = self._keys[req_id]
        at, head = bisect.bisect_left(self._sorted, (key, req_id)), key[: SALT_BYTES + self.SHORTEST * TOKEN_BYTES]
        return sum(other.startswith(head) for other, _ in self._sorted[max(at - 1, 0) : at + 2]) > 1


def _best_ranges(common: list[int], shortest: int) -> list[tuple[int, int, int]]:
    """Disjoint (length, first, end) ranges of sorted keys that save the most reading.

    common[i] is what keys i and i + 1 share. The stack walks the tree of prefixes from its leaves up, and each node
    becomes one group unless the groups below it save more.
    """
    stack: list[tuple[int, int, list[tuple[int, int, int]]]] = [(0, 0, [])]  # length, first key, the groups below
    for index, length in enumerate([*(each if each >= shortest else 0 for each in common), 0]):
        first = index
        groups: list[tuple[int, int, int]] = []
        while stack[-1][0] > length:
            shared, first, below = stack.pop()
            groups = below + groups
            if shared * (index - first) >= sum(each * (end - start - 1) for each, start, end in groups):
                groups = [(shared, first, index + 1)]
        if stack[-1][0] == length:
            stack[-1][2].extend(groups)
        else:
            stack.append((length, first, groups))
    return stack[0][2]
