"""Which prefixes lie in host memory, in blocks of a fixed number of tokens. Every rank holds the same blocks."""

import hashlib
from collections import OrderedDict

from vattn.protos.worker_pb2 import Step, Transfer
from vattn.runtime.cache.prefix_index import TOKEN_BYTES
from vattn.runtime.scheduling.request import SALT_BYTES


class HostBlocks:
    def __init__(self, blocks: int, tokens: int) -> None:
        self._capacity, self.tokens = blocks, tokens
        self._blocks: OrderedDict[bytes, int] = OrderedDict()  # by name, least recently used first
        self._offered: dict[int, tuple[bytes, list[bytes], set[int]]] = {}  # by reqId: a key, its names, those done

    def find(self, key: bytes, first: int) -> list[Transfer]:
        """The copies that would bring back the key's tokens from `first` on, as far as they are here."""
        found = []
        for name in self._names(key)[first // self.tokens :]:
            if name not in self._blocks:
                break
            found.append(name)
        for name in reversed(found):  # a block is of no use without those before it, so the last goes first
            self._blocks.move_to_end(name)
        return [
            Transfer(start=max(index * self.tokens, first), end=(index + 1) * self.tokens, block=self._blocks[name])
            for index, name in enumerate(found, first // self.tokens)
        ]

    def save(self, step: Step, req_id: int, key: bytes, first: int, most: int) -> int:
        """Have the step copy out the slot's blocks from its end back to token `first`, and `most` tokens in all.

        Returns the end of what it will read, or 0. Each block is saved once only, or a small host memory would
        for ever replace one endangered block with another.
        """
        if req_id not in self._offered or not self._offered[req_id][0].startswith(key):
            self._offered[req_id] = key, self._names(key), set()
        _, names, done = self._offered[req_id]
        end = 0
        for index in reversed(range(first // self.tokens, (len(key) - SALT_BYTES) // TOKEN_BYTES // self.tokens)):
            if index in done:
                continue
            name, start = names[index], index * self.tokens
            if name not in self._blocks:
                if len(step.saves) * self.tokens >= most:
                    break
                full = len(self._blocks) == self._capacity
                self._blocks[name] = block = self._blocks.popitem(last=False)[1] if full else len(self._blocks)
                step.saves.add(req_id=req_id, start=start, end=start + self.tokens, block=block)
                end = max(end, start + self.tokens)
            self._blocks.move_to_end(name)
            done.add(index)
        return end

    def taken(self, req_id: int) -> None:
        self._offered.pop(req_id, None)

    def clear(self) -> None:
        self._blocks.clear()
        self._offered.clear()

    def _names(self, key: bytes) -> list[bytes]:
        """For each whole block of a key, a digest of its tokens and of all before them."""
        digest, size, names = hashlib.blake2b(key[:SALT_BYTES], digest_size=16), self.tokens * TOKEN_BYTES, []
        for start in range(SALT_BYTES, len(key) - size + 1, size):
            digest.update(key[start : start + size])
            names.append(digest.digest())
        return names
