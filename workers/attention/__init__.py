"""Attention over contiguous K and V. A back end runs spans of queries; on a GPU, `decode` runs single ones."""

from vattn.workers.attention.backend import AttentionBackend, Spans

__all__ = ["AttentionBackend", "Spans"]
