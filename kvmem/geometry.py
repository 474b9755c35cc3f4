"""Where each token's K and V, and each sequence's recurrent state, lie in the reserved addresses."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from vattn.kvmem.spec import CacheSpec, LayerSpec, StateSpec

# How many small pages make a medium, a large and a huge one. A mapping call costs the same for any size, and a request
# that shares a prefix needs one call for each of its pages.
PAGES_PER_MEDIUM, PAGES_PER_LARGE, PAGES_PER_HUGE = 4, 16, 64
PAGE_SIZES = (PAGES_PER_HUGE, PAGES_PER_LARGE, PAGES_PER_MEDIUM, 1)  # in small pages
MAX_ROWS = 2**31 - 1  # attention kernels index token rows with int32
# A request may continue in an idle slot, without a branch, if that discards at most this many of its cached tokens.
# Sliding windows keep this many extra tokens for the same purpose.
MAX_DISCARDED_TOKENS = 16
SIDE_SLOT_BYTES = 2 << 30


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclass(frozen=True)
class Group:
    """The layers that have one cache spec, and so gain and lose pages together."""

    layers: tuple[int, ...]
    spec: CacheSpec
    buffers: int  # one if the layers are interleaved, else one for each layer's K and V
    token_bytes: int  # in one buffer

    is_state: ClassVar[bool] = False

    @property
    def window(self) -> int | None:
        return self.spec.window

    def bytes_for(self, tokens: int) -> int:
        """Where a slot's first `tokens` tokens end, in each buffer."""
        return tokens * self.token_bytes

    def tokens_in(self, size: int) -> int:
        """How many tokens the first `size` bytes of a slot are enough for."""
        return size // self.token_bytes


@dataclass(frozen=True)
class StateGroup:
    """All recurrent layers. Their states lie side by side in one buffer, and a slot needs them whole or not at all."""

    layers: tuple[int, ...]
    size: int  # of one slot's states, in whole pages

    buffers: ClassVar[int] = 1
    window: ClassVar[None] = None
    is_state: ClassVar[bool] = True

    def bytes_for(self, tokens: int) -> int:
        return self.size if tokens else 0

    def tokens_in(self, size: int) -> int:
        return MAX_ROWS if size >= self.size else 0


@dataclass(frozen=True)
class Geometry:
    specs: tuple[LayerSpec, ...]  # one for each layer; at least one has K and V, unless there are none
    slots: int  # B in the vAttention paper
    max_tokens: int  # in a slot; S in that paper
    page_bytes: int  # of a small page
    interleaved: bool = True  # a token's layers lie side by side
    tile: int = 1  # kernels may read whole tiles of this many tokens
    step_tokens: int = MAX_ROWS  # the most that one step adds to a slot
    side_slots: int = 0  # address ranges for memory that is not cache; see `side.py`

    @cached_property
    def kv_groups(self) -> tuple[Group, ...]:
        groups = []
        for spec in dict.fromkeys(spec for spec in self.specs if isinstance(spec, CacheSpec)):
            layers = tuple(layer for layer, other in enumerate(self.specs) if other == spec)
            buffers = 1 if self.interleaved else spec.tensors * len(layers)
            groups.append(Group(layers, spec, buffers, len(layers) * spec.token_bytes // buffers))
        return tuple(groups)

    @cached_property
    def groups(self) -> tuple[Group | StateGroup, ...]:
        """The groups with K and V, and then that of the recurrent layers, if there are any."""
        layers = tuple(layer for layer, spec in enumerate(self.specs) if isinstance(spec, StateSpec))
        return (*self.kv_groups, StateGroup(layers, self.state_bytes)) if layers else self.kv_groups

    @cached_property
    def token_bytes(self) -> int:
        return sum(spec.token_bytes for spec in self.specs if isinstance(spec, CacheSpec))

    @cached_property
    def state_bytes(self) -> int:
        """The memory behind one sequence's recurrent state; 0 if the model has none."""
        size = sum(sum(spec.tensor_bytes) for spec in self.specs if isinstance(spec, StateSpec))
        return round_up(size, self.page_bytes or 1)

    @property
    def slot_bytes(self) -> int:
        """One slot's addresses, over all buffers."""
        return self.max_tokens * self.token_bytes + self.state_bytes

    @cached_property
    def buffers(self) -> int:
        return sum(group.buffers for group in self.kv_groups)

    @property
    def reserved_bytes(self) -> int:
        return self.slots * self.slot_bytes

    def aligned(self) -> "Geometry":
        """This geometry with slots lengthened to whole pages and whole tiles."""
        units = (self.page_bytes // math.gcd(self.page_bytes, group.token_bytes) for group in self.kv_groups)
        return replace(self, max_tokens=round_up(self.max_tokens, math.lcm(self.tile, *units)))

    def bytes_for(self, tokens: int) -> int:
        """The memory behind a slot of `tokens` tokens."""
        return sum(round_up(group.bytes_for(tokens), self.page_bytes) * group.buffers for group in self.groups)

    def growth_bytes(self, tokens: int) -> int:
        """The most memory that `tokens` more tokens add to a slot."""
        return self.bytes_for(tokens) - self.state_bytes if tokens else 0

    def peak_bytes(self, tokens: int) -> int:
        """The most memory behind a slot on its way to `tokens` tokens, if its windows slide at every step."""
        size = self.state_bytes
        for group in self.kv_groups:
            held = tokens * group.token_bytes
            if group.window:
                # A step is mapped while the one before still needs its window, and a large page may overhang each end.
                reach = group.window + MAX_DISCARDED_TOKENS + 2 * (self.step_tokens + self.tile)
                held = min(held, reach * group.token_bytes + 2 * PAGES_PER_LARGE * self.page_bytes)
            size += round_up(held, self.page_bytes) * group.buffers
        return size

    def default_page_bytes(self, granularity: int) -> int:
        """About 16 tokens: little is left unused, and a decoding request seldom needs a call."""
        wanted = 16 * min(group.token_bytes for group in self.kv_groups)
        return max(granularity, min(max(1 << (wanted.bit_length() - 1), 64 << 10), 2 << 20))
