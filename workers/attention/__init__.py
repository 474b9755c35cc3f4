"""Attention over contiguous K and V. A back end runs the prefills, and on a GPU `decode` runs the decodes."""

from vattn.workers.attention.backend import AttentionBackend, Spans

__all__ = ["AttentionBackend", "Spans"]
