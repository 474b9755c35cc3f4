"""KV offloading for models with a recurrent state, whose prefix is of use only together with the state at its end."""

import hashlib
from typing import NamedTuple

from vattn.kvmem.geometry import Geometry
from vattn.protos.worker_pb2 import Step, Transfer
from vattn.runtime.cache.host_blocks import HostBlocks
from vattn.runtime.cache.keys import key_size, num_tokens_in


class _SavedState(NamedTuple):
    length: int
    anchor: bytes | None  # the hash of the last whole block before it, which rules most prompts out quickly


class HostStates(HostBlocks):
    """A slot is saved whole: its blocks, of which the last may be partly filled, and `state_blocks` of state."""

    def __init__(self, blocks: int, block_tokens: int, state_blocks: int) -> None:
        super().__init__(blocks, block_tokens)
        self._state_blocks = state_blocks
        self._states: dict[bytes, _SavedState] = {}  # by the hash of the state's last block

    def find(self, key: bytes, first: int) -> list[Transfer]:
        """The copies that would restore the key's tokens from `first` up to its last saved state, and that state."""
        self._states = {name: saved for name, saved in self._states.items() if name in self._blocks}
        whole, size = self._hashes(key), self._block_tokens
        anchors = {None, *whole}
        lengths = {length for length, anchor in self._states.values() if anchor in anchors}
        for length in sorted((each for each in lengths if first < each <= num_tokens_in(key)), reverse=True):
            hashes = whole[: length // size] + self._closing_hashes(key[: key_size(length)])
            if all(each in self._blocks for each in hashes[first // size :]):
                return self._restores(hashes, length, first)
        return []

    def save(self, step: Step, req_id: int, key: bytes, first: int, max_tokens: int) -> int:
        if not super().save(step, req_id, key, first, max_tokens):
            return 0
        length, hashes = num_tokens_in(key), self._progress[req_id].hashes
        whole = length // self._block_tokens
        self._states[hashes[-1]] = _SavedState(length, hashes[whole - 1] if whole else None)
        return length

    def _hashes_to_save(self, key: bytes) -> list[bytes]:
        return self._hashes(key) + self._closing_hashes(key)

    def _num_blocks(self, length: int) -> int:
        return -(-length // self._block_tokens) + self._state_blocks

    def _transfer(self, index: int, length: int) -> Transfer:
        state_block = index - (self._num_blocks(length) - self._state_blocks)
        if state_block < 0:
            return super()._transfer(index, length)
        return Transfer(start=length, end=length, state_block=state_block)

    def _closing_hashes(self, key: bytes) -> list[bytes]:
        """Those of the blocks after the whole ones. They belong to this very key, and to none that extends it."""
        length, digest = num_tokens_in(key), hashlib.blake2b(key, digest_size=16).digest()
        return [digest + nth.to_bytes(4) for nth in range(self._num_blocks(length) - length // self._block_tokens)]


def host_memory(geometry: Geometry, blocks: int, block_tokens: int) -> HostBlocks | None:
    """The table of the kind that this model needs, or None if nothing is offloaded."""
    if not blocks:
        return None
    state_blocks = -(-geometry.state_bytes // (block_tokens * geometry.token_bytes))
    return HostStates(blocks, block_tokens, state_blocks) if state_blocks else HostBlocks(blocks, block_tokens)
