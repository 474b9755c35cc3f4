"""What one layer keeps in the cache. Layers with equal specs share buffers, and all buffers draw on one pool."""

import math
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class CacheSpec:
    """A layer's K and V, each [kv_heads, head_dim] for a token."""

    kv_heads: int
    head_dim: int
    element_bytes: int
    window: int | None = None  # how many tokens a query attends to, its own included; None for all

    tensors: ClassVar[int] = 2  # K and V

    @property
    def token_shape(self) -> tuple[int, ...]:
        """The shape of one token in each of its tensors."""
        return self.kv_heads, self.head_dim

    @property
    def token_bytes(self) -> int:
        """One token's bytes, over all its tensors."""
        return self.tensors * self.kv_heads * self.head_dim * self.element_bytes


@dataclass(frozen=True)
class LatentSpec(CacheSpec):
    """Latent attention's one vector for a token. It is the key, and without its first dimensions it is the value."""

    rope_dim: int = 0  # those first dimensions

    tensors: ClassVar[int] = 1


STATE_ALIGNMENT = 128  # each tensor of a state starts at a multiple of this many bytes


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer's state: tensors of a fixed size, which every token of the sequence overwrites."""

    shapes: tuple[tuple[int, ...], ...]
    element_bytes: tuple[int, ...]  # for each shape

    @property
    def tensor_bytes(self) -> list[int]:
        """What each tensor takes, with its padding."""
        sizes = (math.prod(shape) * each for shape, each in zip(self.shapes, self.element_bytes, strict=True))
        return [size + -size % STATE_ALIGNMENT for size in sizes]


LayerSpec = CacheSpec | StateSpec
