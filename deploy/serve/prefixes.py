"""Which replica has seen the most of a prompt. Plain data: no tokenizer, no Ray."""

import random
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from vattn.runtime.prompts import Chat, Prompt

Name = TypeVar("Name", bound=Hashable)
Salted = tuple[Prompt, str | None]  # a prompt and its cache_salt

BLOCK_BYTES = 256  # 64 token ids, or about as many tokens of English
MOST_BLOCKS = 1024  # of one prompt
REMEMBERED_BLOCKS = 32_768  # of one replica: two million tokens, which is more than most caches hold

# A replica is overloaded once it has this many more requests, and this share more, than the least busy one.
SLACK_REQUESTS, SLACK_SHARE = 8, 0.25


def prefix_of(prompt: Prompt, cache_salt: str | None) -> list[int]:
    """For each whole block of the prompt, a checksum of all up to its end."""
    if isinstance(prompt, Chat):
        prompt = "".join(f"{message['role']}\0{message['content']}\0" for message in prompt.checked_messages())
    limit = MOST_BLOCKS * BLOCK_BYTES
    data = prompt[:limit].encode() if isinstance(prompt, str) else array("i", prompt[:limit]).tobytes()
    sums = [zlib.crc32((cache_salt or "").encode())]
    for end in range(BLOCK_BYTES, min(len(data), limit) + 1, BLOCK_BYTES):
        sums.append(zlib.crc32(data[end - BLOCK_BYTES : end], sums[-1]))
    return sums[1:]


class PrefixTable(Generic[Name]):
    """What was sent where. It is a guess at the caches, and a wrong one only costs time."""

    def __init__(self, capacity: int = REMEMBERED_BLOCKS) -> None:
        self._capacity = capacity
        self._seen: dict[Name, OrderedDict[int, None]] = {}  # the least recently used first

    def rank(self, prefix: Sequence[int], loads: Mapping[Name, int]) -> list[Name]:
        """The longest match first, then the least busy. The overloaded come last."""
        least = min(loads.values(), default=0)

        def order(name: Name) -> tuple[bool, int, int, float]:
            overloaded = loads[name] >= least * (1 + SLACK_SHARE) + SLACK_REQUESTS
            return overloaded, 0 if overloaded else -self._matched(name, prefix), loads[name], random.random()

        return sorted(loads, key=order)

    def record(self, name: Name, prefix: Sequence[int]) -> None:
        seen = self._seen.setdefault(name, OrderedDict())
        for block in reversed(prefix):  # so that a prompt is forgotten from its end, as a cache evicts it
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > self._capacity:
            seen.popitem(last=False)

    def keep_only(self, names: Sequence[Name]) -> None:
        self._seen = {name: self._seen[name] for name in names if name in self._seen}

    def _matched(self, name: Name, prefix: Sequence[int]) -> int:
        seen = self._seen.get(name, ())
        return next((count for count, block in enumerate(prefix) if block not in seen), len(prefix))
