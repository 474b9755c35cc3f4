"""Where a worker's weights are: on its device, in host memory or nowhere, and perhaps inherited from a predecessor."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.kvmem.backends.base import Backend
from vattn.kvmem.kept.backend import KeptBackend
from vattn.workers.checkpoint.loaded import LoadedWeights
from vattn.workers.execution.host_weights import HostWeights
from vattn.workers.execution.loader import Findings, LoadOptions
from vattn.workers.layers.context import Adapt

ACTIVATION_ROOM = 3 << 30  # bytes to leave free after loading, if need be by making other engines give up pages

M = TypeVar("M")


class WeightStore:
    """If its pages are kept for a successor, it leaves their checksum. So weights that a fault has hit are not used."""

    def __init__(self, memory: Backend) -> None:
        self._on_gpu, self._kept = memory.device.type == "cuda", memory if isinstance(memory, KeptBackend) else None
        self.arena = Arena(memory) if self._on_gpu or self._kept else None
        self.loaded, self._findings = LoadedWeights(), Findings()
        self._host: HostWeights | None = None
        self._needs_checksum = self.is_inherited = False
        if self._kept and self._kept.inherited_label:
            assert self.arena
            self.arena.adopt(self._kept.claim)
            self.is_inherited = self._checksum() == self._kept.inherited_label
        if self._kept and not self.is_inherited:  # The old pages are of no use, and new weights may need their memory.
            self._kept.drop_unclaimed()

    @property
    def size(self) -> int:
        return self.arena.size if self.arena else self.loaded.size

    def load(self, load: Callable[[Arena | None, LoadOptions], M], skipped: Collection[str], adapt: Adapt | None) -> M:
        model = load(self.arena, LoadOptions(self.loaded, skipped, adapt, self.is_inherited, self._findings))
        if not self.is_inherited:  # Otherwise the memory is still held, for the cache that may be inherited too.
            self._make_room()
        self._needs_checksum = True
        self.renew_checksum()
        return model

    def update(self, batches: Iterable[Mapping[str, Tensor]]) -> None:
        self._disown()
        self._needs_checksum = True  # It waits for the next step, as an update may have a message for each tensor.
        if self._host:
            self._host.is_stale = True
        for tensors in batches:
            self.loaded.update(tensors)

    def renew_checksum(self) -> None:
        if self._kept and self._needs_checksum:
            self._kept.set_label(self._checksum())
        self._needs_checksum = False

    def move_to_host(self) -> None:
        """On a CPU they are there already. Raises OutOfMemoryError or RuntimeError if the host has no room."""
        if self._on_gpu and self.arena:
            self._host = self._host or HostWeights(self.arena)
            self._disown()
            self._host.leave_device()

    def return_to_device(self) -> None:
        if self._host:
            self._host.return_to_device()
            self._make_room()
            self._needs_checksum = True

    def drop(self) -> None:
        """The model must have been dropped."""
        self._disown()
        self.loaded, self.is_inherited = LoadedWeights(), False
        if self._host:
            self._host.close()
            self._host = None
        if self.arena:
            self.arena.clear()

    def _make_room(self) -> None:
        if self._on_gpu and self.arena:
            self.arena.make_room(ACTIVATION_ROOM)

    def _disown(self) -> None:
        """A successor must not use what the arena holds from now on."""
        self._needs_checksum = False
        if self._kept:
            self._kept.set_label(0)

    def _checksum(self) -> int:
        assert self.arena
        return int(self.arena.pages.view(torch.int64).sum()) or 1
