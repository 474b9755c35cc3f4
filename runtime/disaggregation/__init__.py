"""Prefill apart from decode: an engine that has its long prompts computed elsewhere, and one that computes them.

The drivers exchange only a `PrefillJob`. The cache goes from rank to rank; see `workers/execution/kv_transfers.py`.
"""
