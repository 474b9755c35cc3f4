"""Which prefixes lie in host memory, in blocks of a fixed number of tokens. Every rank holds the same blocks."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator

from vattn.protos.worker_pb2 import Step
from vattn.runtime.prefix import TOKEN_BYTES
from vattn.runtime.request import SALT_BYTES
from vattn.workers.offload import BLOCK_TOKENS

BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES


def _names(key: bytes) -> Iterator[bytes]:
    """For each whole block of a key, a digest of its tokens and of all before them."""
    digest = hashlib.blake2b(key[:SALT_BYTES], digest_size=16)
    for start in range(SALT_BYTES, len(key) - BLOCK_BYTES + 1, BLOCK_BYTES):
        digest.update(key[start : start + BLOCK_BYTES])
        yield digest.digest()


class HostBlocks:
    def __init__(self, blocks: int) -> None:
        self._capacity = blocks
        self._blocks: OrderedDict[bytes, int] = OrderedDict()  # by name, least recently used first
        self._offered: dict[int, tuple[bytes, list[bytes], set[int]]] = {}  # by reqId: a key, its names, those done

    def find(self, key: bytes, first: int) -> list[int]:
        """The blocks that go on from token `first` of the key, the one that holds that token included."""
        found = []
        for name in list(_names(key))[first // BLOCK_TOKENS :]:
            if name not in self._blocks:
                break
            found.append(name)
        for name in reversed(found):  # a block is of no use without those before it, so the last goes first
            self._blocks.move_to_end(name)
        return [self._blocks[name] for name in found]

    def save(self, step: Step, req_id: int, key: bytes, first: int, most: int) -> int:
        """Have the step copy out up to `most` of the slot's blocks, from its end back to token `first`.

        Returns the end of what it will read, or 0. Each block is saved once only, or a small host memory would
        for ever replace one endangered block with another.
        """
        if req_id not in self._offered or not self._offered[req_id][0].startswith(key):
            self._offered[req_id] = key, list(_names(key)), set()
        _, names, done = self._offered[req_id]
        end = 0
        for index in reversed(range(first // BLOCK_TOKENS, (len(key) - SALT_BYTES) // BLOCK_BYTES)):
            if index in done:
                continue
            name, start = names[index], index * BLOCK_TOKENS
            if name not in self._blocks:
                if len(step.saves) >= most:
                    break
                full = len(self._blocks) == self._capacity
                self._blocks[name] = block = self._blocks.popitem(last=False)[1] if full else len(self._blocks)
                step.saves.add(req_id=req_id, start=start, end=start + BLOCK_TOKENS, block=block)
                end = max(end, start + BLOCK_TOKENS)
            self._blocks.move_to_end(name)
            done.add(index)
        return end

    def taken(self, req_id: int) -> None:
        self._offered.pop(req_id, None)

    def clear(self) -> None:
        self._blocks.clear()
        self._offered.clear()
