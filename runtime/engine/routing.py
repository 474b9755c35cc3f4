"""Chooses a replica by a prompt's prefix and by load, for --data-parallel-size and for the Ray Serve application.

It needs no tokenizer and no Ray.
"""

import random
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from vattn.runtime.prompts import Chat, ImagePrompt, Prompt

ReplicaKey = TypeVar("ReplicaKey", bound=Hashable)
SaltedPrompt = tuple[Prompt, str | None]  # a prompt and its cache_salt

BLOCK_BYTES = 256  # 64 token ids, or about as many tokens of English
MAX_PROMPT_BLOCKS = 1024  # only so many blocks at the start of a prompt are hashed
REMEMBERED_BLOCKS = 32_768  # for each replica: two million tokens, which is more than most caches hold

# A replica is overloaded once it has SLACK_SHARE plus SLACK_REQUESTS more requests than the least busy one.
SLACK_REQUESTS, SLACK_SHARE = 8, 0.25


def prefix_hashes(prompt: Prompt, cache_salt: str | None, weights: bytes = b"") -> list[int]:
    """Return one hash for each whole block of the prompt. It covers the salt and the prompt up to that block's end.

    It also covers `weights`, which stands for the model or the LoRA adapter, since those share no cache.
    """
    if isinstance(prompt, Chat):
        prompt = "".join(f"{message['role']}\0{message['content']}\0" for message in prompt.checked_messages())
    elif isinstance(prompt, ImagePrompt):
        prompt = prompt.prompt
    limit = MAX_PROMPT_BLOCKS * BLOCK_BYTES
    data = prompt[:limit].encode() if isinstance(prompt, str) else array("i", prompt[:limit]).tobytes()
    hashes = [zlib.crc32((cache_salt or "").encode(), zlib.crc32(weights))]
    for end in range(BLOCK_BYTES, min(len(data), limit) + 1, BLOCK_BYTES):
        hashes.append(zlib.crc32(data[end - BLOCK_BYTES : end], hashes[-1]))
    return hashes[1:]


class PrefixTable(Generic[ReplicaKey]):
    """Remembers which blocks each replica was sent. That is a guess at its cache, and a wrong guess only costs time."""

    def __init__(self, capacity: int = REMEMBERED_BLOCKS) -> None:
        self._capacity = capacity
        self._seen: dict[ReplicaKey, OrderedDict[int, None]] = {}  # the least recently used first

    def rank(self, prefix: Sequence[int], loads: Mapping[ReplicaKey, int]) -> list[ReplicaKey]:
        """Order the replicas by the longest matching prefix, and then by the least load. Overloaded ones come last."""
        least = min(loads.values(), default=0)

        def order(replica: ReplicaKey) -> tuple[bool, int, int, float]:
            overloaded = loads[replica] >= least * (1 + SLACK_SHARE) + SLACK_REQUESTS
            matching = 0 if overloaded else self._matching_blocks(replica, prefix)
            return overloaded, -matching, loads[replica], random.random()

        return sorted(loads, key=order)

    def record(self, replica: ReplicaKey, prefix: Sequence[int]) -> None:
        seen = self._seen.setdefault(replica, OrderedDict())
        for block in reversed(prefix):  # so that a prompt is forgotten from its end, as a cache evicts it
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > self._capacity:
            seen.popitem(last=False)

    def keep_only(self, replicas: Sequence[ReplicaKey]) -> None:
        self._seen = {replica: self._seen[replica] for replica in replicas if replica in self._seen}

    def _matching_blocks(self, replica: ReplicaKey, prefix: Sequence[int]) -> int:
        seen = self._seen.get(replica, ())
        return next((count for count, block in enumerate(prefix) if block not in seen), len(prefix))
