"""A KV cache in virtual memory: contiguous tensors whose pages are mapped as tokens arrive.

`Ledger` decides which pages go where, in plain arithmetic. `Mapper` carries its plans out on a device,
through a `Backend`. `KVCache` joins the two for use outside the engine.
"""

from vattn.kvmem.backend import MappingError, OutOfMemoryError
from vattn.kvmem.cache import KVCache

__all__ = ["KVCache", "MappingError", "OutOfMemoryError"]
