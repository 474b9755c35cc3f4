"""What the ledger asks of every mapper for one step. Offsets are bytes into a slot, in each buffer of a group."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Map(NamedTuple):
    """Map a free page at [start, end). With a `source`, map all the pages that this other slot has there."""

    group: int
    req_id: int
    start: int
    end: int
    source: int | None = None


class Unmap(NamedTuple):
    """Unmap the page at `start`, once step `fence` has finished."""

    group: int
    req_id: int
    start: int
    fence: int


class Copy(NamedTuple):
    """Before the step runs, copy [start, end) from slot `source`."""

    group: int
    req_id: int
    start: int
    end: int
    source: int


@dataclass
class Plan:
    step: int
    now: list[Map | Unmap] = field(default_factory=list)  # the step waits for these
    copies: list[Copy] = field(default_factory=list)
    ahead: list[Map | Unmap] = field(default_factory=list)  # these run in the background, beside the step
    pool_bytes: int = 0  # the physical memory to hold afterwards, mapped or not
