"""KV offloading: which prefixes lie in host memory, in blocks of a fixed number of tokens.

Every rank holds the same blocks, so the driver keeps one table for all.
"""

import hashlib
from collections import OrderedDict
from typing import NamedTuple

from vattn.protos.worker_pb2 import Step, Transfer
from vattn.runtime.cache.keys import NAMESPACE_BYTES, key_size, num_tokens_in


class _Progress(NamedTuple):
    """How far the saving of one idle slot has got."""

    key: bytes
    hashes: list[bytes]  # of its blocks
    saved: set[int]  # indices into `hashes`


class HostBlocks:
    def __init__(self, blocks: int, block_tokens: int) -> None:
        self._capacity, self._block_tokens = blocks, block_tokens
        self._blocks: OrderedDict[bytes, int] = OrderedDict()  # by hash, least recently used first
        self._progress: dict[int, _Progress] = {}  # by reqId

    def find(self, key: bytes, first: int) -> list[Transfer]:
        """The copies that would restore the key's tokens from `first` on, as far as host memory has them."""
        hashes, end = self._hashes(key), first // self._block_tokens
        while end < len(hashes) and hashes[end] in self._blocks:
            end += 1
        return self._restores(hashes[:end], end * self._block_tokens, first)

    def save(self, step: Step, req_id: int, key: bytes, first: int, max_tokens: int) -> int:
        """Have the step save the slot's blocks from its end back to token `first`, until it saves `max_tokens` in all.

        Returns the end of the tokens that the step will read from the slot, or 0. A slot's block is saved only once.
        Otherwise a small host memory would keep replacing one block that is about to be evicted with another.
        """
        if req_id not in self._progress or not self._progress[req_id].key.startswith(key):
            self._progress[req_id] = _Progress(key, self._hashes_to_save(key), set())
        _, hashes, saved = self._progress[req_id]
        end, size, length = 0, self._block_tokens, num_tokens_in(key)
        for index in reversed(range(first // size, self._num_blocks(length))):
            if index in saved:
                continue
            block_hash = hashes[index]
            if block_hash not in self._blocks:
                if len(step.saves) * size >= max_tokens:
                    break
                full = len(self._blocks) == self._capacity
                self._blocks[block_hash] = block = self._blocks.popitem(last=False)[1] if full else len(self._blocks)
                step.saves.add(req_id=req_id, block=block).MergeFrom(self._transfer(index, length))
                end = max(end, (index + 1) * size)
            self._blocks.move_to_end(block_hash)
            saved.add(index)
        return end

    def slot_reused(self, req_id: int) -> None:
        self._progress.pop(req_id, None)

    def clear(self) -> None:
        self._blocks.clear()
        self._progress.clear()

    def _restores(self, hashes: list[bytes], length: int, first: int) -> list[Transfer]:
        """The copies of the tokens [first, length), whose blocks are all here. `hashes` begins with token 0's."""
        restores = []
        # A block is useless without those before it, so the last is evicted first.
        for index in reversed(range(first // self._block_tokens, len(hashes))):
            self._blocks.move_to_end(hashes[index])
            restores.append(restore := self._transfer(index, length))
            restore.start, restore.block = max(restore.start, first), self._blocks[hashes[index]]
        return restores[::-1]

    def _num_blocks(self, length: int) -> int:
        """How many blocks are saved of a slot with `length` tokens."""
        return length // self._block_tokens

    def _transfer(self, index: int, length: int) -> Transfer:
        """What one of those blocks holds."""
        return Transfer(start=index * self._block_tokens, end=min((index + 1) * self._block_tokens, length))

    def _hashes_to_save(self, key: bytes) -> list[bytes]:
        return self._hashes(key)

    def _hashes(self, key: bytes) -> list[bytes]:
        """For each whole block of a key, a digest of its tokens and of all before them."""
        digest, size, hashes = hashlib.blake2b(key[:NAMESPACE_BYTES], digest_size=16), self._block_tokens, []
        for start in range(0, num_tokens_in(key) - size + 1, size):
            digest.update(key[key_size(start) : key_size(start + size)])
            hashes.append(digest.digest())
        return hashes
