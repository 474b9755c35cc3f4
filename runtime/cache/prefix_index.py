"""Finds slots by the tokens that they hold, exact to the token.

Keys are kept in sorted order, where the longest common prefix of a new key is with one of its two neighbours.
"""

import bisect
import sys
from collections.abc import Iterator
from itertools import islice, takewhile

from vattn.runtime.cache.keys import common_prefix_length, key_size, num_tokens_in


class PrefixIndex:
    def __init__(self) -> None:
        self._keys: dict[int, bytes] = {}  # by reqId
        self._sorted: list[tuple[bytes, int]] = []

    def put(self, req_id: int, key: bytes) -> None:
        self.remove(req_id)
        if num_tokens_in(key) > 0:
            self._keys[req_id] = key
            bisect.insort(self._sorted, (key, req_id))

    def remove(self, req_id: int) -> None:
        if req_id in self._keys:
            del self._sorted[bisect.bisect_left(self._sorted, (self._keys.pop(req_id), req_id))]

    def clear(self) -> None:
        self._keys.clear()
        self._sorted.clear()

    def key(self, req_id: int) -> bytes:
        return self._keys.get(req_id, b"")

    def truncate(self, req_id: int, tokens: int) -> None:
        if num_tokens_in(key := self.key(req_id)) > tokens:
            self.put(req_id, key[: key_size(tokens)])

    def prefixes_of(self, key: bytes) -> Iterator[tuple[int, int]]:
        """The slots whose tokens are a prefix of `key`, or all of it, as (reqId, length). The longest comes first."""
        end = len(self._sorted)
        while end := bisect.bisect_right(self._sorted, (key, sys.maxsize), hi=end):
            end -= 1
            other, req_id = self._sorted[end]
            if not (common := common_prefix_length(key, other)):
                return
            if common == num_tokens_in(other):
                yield req_id, common
            key = key[: key_size(common)]  # a prefix that sorts before `other` is also one of `other`

    def extensions_of(self, key: bytes) -> list[int]:
        """The reqIds of the slots whose tokens begin with all of the key's."""
        after = islice(self._sorted, bisect.bisect_left(self._sorted, (key, -1)), None)
        return [req_id for _, req_id in takewhile(lambda entry: entry[0].startswith(key), after)]

    def matches(self, key: bytes) -> dict[int, int]:
        """For a few slots, how many tokens each has in common with `key`.

        They include a slot with the longest match. If a slot holds exactly that match and no more, they include it too,
        since a request can continue in such a slot without a copy.
        """
        at = bisect.bisect_left(self._sorted, (key, -1))
        found = {req_id: common_prefix_length(key, other) for other, req_id in self._sorted[max(at - 1, 0) : at + 1]}
        best = max(found.values(), default=0)
        if best:
            _, req_id = self._sorted[bisect.bisect_left(self._sorted, (key[: key_size(best)], -1))]
            found[req_id] = best
        return {req_id: tokens for req_id, tokens in found.items() if tokens}
