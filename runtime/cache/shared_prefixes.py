"""Groups the running requests by common prefix, so that decode attention reads each prefix once (cascade attention)."""

import bisect
from itertools import pairwise
from typing import NamedTuple

from vattn.runtime.cache.keys import common_prefix_length, key_size, num_tokens_in
from vattn.runtime.cache.prefix_index import PrefixIndex


class SharedPrefixes(PrefixIndex):
    MIN_LENGTH = 256  # tokens; reading a shorter prefix once does not pay for the extra piece of work

    def __init__(self) -> None:
        super().__init__()
        self._common: dict[tuple[bytes, bytes], int] = {}  # the common tokens of each pair of neighbouring keys
        self._stale = False

    def put(self, req_id: int, key: bytes) -> None:
        if num_tokens_in(key) >= self.MIN_LENGTH:
            super().put(req_id, key)
            self._stale |= self._shares_a_prefix(req_id)

    def remove(self, req_id: int) -> None:
        self._stale |= req_id in self._keys and self._shares_a_prefix(req_id)
        super().remove(req_id)

    def groups_if_changed(self) -> list[tuple[int, list[int]]] | None:
        """Each group's prefix length and reqIds, or None if they are the same as at the last call."""
        if not self._stale:
            return None
        pairs = list(pairwise(key for key, _ in self._sorted))
        self._common = {
            pair: self._common[pair] if pair in self._common else common_prefix_length(*pair) for pair in pairs
        }
        groups = _best_groups([self._common[pair] for pair in pairs], self.MIN_LENGTH)
        self._stale = False
        return [(length, [req_id for _, req_id in self._sorted[first:end]]) for length, first, end in groups]

    def _shares_a_prefix(self, req_id: int) -> bool:
        key = self._keys[req_id]
        at, head = bisect.bisect_left(self._sorted, (key, req_id)), key[: key_size(self.MIN_LENGTH)]
        return sum(other.startswith(head) for other, _ in self._sorted[max(at - 1, 0) : at + 2]) > 1


class _Group(NamedTuple):
    """The sorted keys [first, end), which have `length` tokens in common."""

    length: int
    first: int
    end: int


def _best_groups(common: list[int], min_length: int) -> list[_Group]:
    """The disjoint groups that save the most reading. common[i] is how many tokens keys i and i + 1 share.

    The stack walks the tree of prefixes from its leaves up. Each node becomes one group, unless the groups below it
    save more.
    """
    stack: list[tuple[int, int, list[_Group]]] = [(0, 0, [])]  # a node's length, its first key, the groups below it
    for index, length in enumerate([*(each if each >= min_length else 0 for each in common), 0]):
        first = index
        groups: list[_Group] = []
        while stack[-1][0] > length:
            shared, first, below = stack.pop()
            groups = below + groups
            if shared * (index - first) >= sum(each.length * (each.end - each.first - 1) for each in groups):
                groups = [_Group(shared, first, index + 1)]
        if stack[-1][0] == length:
            stack[-1][2].extend(groups)
        else:
            stack.append((length, first, groups))
    return stack[0][2]
