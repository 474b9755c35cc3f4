"""The kernels of `reference`, for a GPU. All are in Triton."""

from vattn.workers.speculation.kernels.acceptance import accept, store_samples
from vattn.workers.speculation.kernels.positions import keys_at, lengthened, resolve_tokens, start_drafts
from vattn.workers.speculation.kernels.rows import copy_rows, join_norms

__all__ = [
    "accept",
    "copy_rows",
    "join_norms",
    "keys_at",
    "lengthened",
    "resolve_tokens",
    "start_drafts",
    "store_samples",
]
