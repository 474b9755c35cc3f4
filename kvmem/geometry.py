"""Where each token's K and V lie in the reserved addresses."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from vattn.kvmem.spec import CacheSpec

# How many small pages make a large one, and a huge one. A mapping call costs the same for any size, and a request that
# shares a prefix needs one call for each of its pages.
PAGES_PER_LARGE, PAGES_PER_HUGE = 16, 64
MAX_ROWS = 2**31 - 1  # attention kernels index token rows with int32
# A request may continue in an idle slot, without a branch, if that discards at most this many of its cached tokens.
# Sliding windows keep this many extra tokens for the same purpose.
MAX_DISCARDED_TOKENS = 16


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclass(frozen=True)
class Group:
    """The layers that have one cache spec, and so gain and lose pages together."""

    layers: tuple[int, ...]
    spec: CacheSpec
    buffers: int  # one if the layers are interleaved, else one for each layer's K and V
    token_bytes: int  # in one buffer

    @property
    def window(self) -> int | None:
        return self.spec.window


@dataclass(frozen=True)
class Geometry:
    specs: tuple[CacheSpec, ...]  # one for each layer
    slots: int  # B in the vAttention paper
    max_tokens: int  # in a slot; S in that paper
    page_bytes: int  # of a small page
    interleaved: bool = True  # a token's layers lie side by side
    tile: int = 1  # kernels may read whole tiles of this many tokens
    step_tokens: int = MAX_ROWS  # the most that one step adds to a slot

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        groups = []
        for spec in dict.fromkeys(self.specs):
            layers = tuple(layer for layer, other in enumerate(self.specs) if other == spec)
            buffers = 1 if self.interleaved else spec.tensors * len(layers)
            groups.append(Group(layers, spec, buffers, len(layers) * spec.token_bytes // buffers))
        return tuple(groups)

    @cached_property
    def token_bytes(self) -> int:
        return sum(spec.token_bytes for spec in self.specs)

    @cached_property
    def buffers(self) -> int:
        return sum(group.buffers for group in self.groups)

    @property
    def reserved_bytes(self) -> int:
        return self.slots * self.max_tokens * self.token_bytes

    def aligned(self) -> "Geometry":
        """This geometry with slots lengthened to whole pages and whole tiles."""
        units = (self.page_bytes // math.gcd(self.page_bytes, group.token_bytes) for group in self.groups)
        return replace(self, max_tokens=round_up(self.max_tokens, math.lcm(self.tile, *units)))

    def bytes_for(self, tokens: int) -> int:
        """The memory behind a slot of `tokens` tokens."""
        return sum(round_up(tokens * group.token_bytes, self.page_bytes) * group.buffers for group in self.groups)

    def peak_bytes(self, tokens: int) -> int:
        """The most memory behind a slot on its way to `tokens` tokens, if its windows slide at every step."""
        size = 0
        for group in self.groups:
            held = tokens * group.token_bytes
            if group.window:
                # A step is mapped while the one before still needs its window, and a large page may overhang each end.
                reach = group.window + MAX_DISCARDED_TOKENS + 2 * (self.step_tokens + self.tile)
                held = min(held, reach * group.token_bytes + 2 * PAGES_PER_LARGE * self.page_bytes)
            size += round_up(held, self.page_bytes) * group.buffers
        return size

    def default_page_bytes(self, granularity: int) -> int:
        """About 16 tokens: little is left unused, and a decoding request seldom needs a call."""
        wanted = 16 * min(group.token_bytes for group in self.groups)
        return max(granularity, min(max(1 << (wanted.bit_length() - 1), 64 << 10), 2 << 20))
