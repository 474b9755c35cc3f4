"""--keep-memory-on-restart: the driver holds each rank's pages too, so that they outlive the rank."""

import logging
from dataclasses import replace

from vattn.kvmem.kept.keeper import Keeper
from vattn.workers.transport.rank_process import LOOPBACK, Placement

log = logging.getLogger(__name__)


class Keepers:
    def __init__(self) -> None:
        self._keepers: list[Keeper] = []

    def assign(self, placements: list[Placement]) -> list[Placement]:
        """A page can be passed only within a node. So if a rank runs on another, nothing is kept."""
        if any(each.host != LOOPBACK for each in placements):
            log.warning(
                "Some workers are not on the driver's node, so --keep-memory-on-restart does not apply to them."
            )
            self.close()
            return placements
        self._keepers = self._keepers or [Keeper() for _ in placements]
        return [replace(each, keeper=keeper.address) for each, keeper in zip(placements, self._keepers, strict=True)]

    def close(self) -> None:
        while self._keepers:
            self._keepers.pop().close()
