"""A KV cache in virtual memory: contiguous tensors whose pages are mapped as tokens arrive.

`Geometry` says where each token lies, from a `CacheSpec` for each layer. `Ledger` decides which pages go where, in
plain arithmetic. `Mapper` carries its plans out on a device, through a `Backend`. `KVCache` joins them for use outside
the engine. `Arena` uses the same back ends for a model's weights.
"""

from typing import TYPE_CHECKING

from vattn.kvmem.errors import MappingError, OutOfMemoryError

if TYPE_CHECKING:
    from vattn.kvmem.cache import KVCache

__all__ = ["KVCache", "MappingError", "OutOfMemoryError"]


def __getattr__(name: str) -> "type[KVCache]":
    """`KVCache` is imported on first use, so that the scheduler can import the ledger without torch."""
    if name != "KVCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vattn.kvmem.cache import KVCache

    return KVCache
