"""The key that the prefix cache knows a sequence by: a namespace, followed by the token ids as int32.

The namespace is a digest of everything but the tokens that decides whether two sequences may share K and V. That is
the cache salt and the LoRA adapter. Keys in different namespaces have no common prefix. An image's tokens are not ids
in a key, but numbers that depend on its pixels (`scheduling/images.py`).
"""

import hashlib
import secrets

import numpy as np

NAMESPACE_BYTES = 16
TOKEN_BYTES = 4


def namespace(cache_salt: str | None, adapter_digest: bytes = b"") -> bytes:
    return hashlib.blake2b((cache_salt or "").encode(), digest_size=NAMESPACE_BYTES, key=adapter_digest).digest()


def private_namespace() -> bytes:
    """A namespace that no other request has."""
    return secrets.token_bytes(NAMESPACE_BYTES)


def key_size(tokens: int) -> int:
    """The size of a key that has this many tokens."""
    return NAMESPACE_BYTES + tokens * TOKEN_BYTES


def num_tokens_in(key: bytes) -> int:
    return (len(key) - NAMESPACE_BYTES) // TOKEN_BYTES


def common_prefix_length(a: bytes, b: bytes) -> int:
    """The length of two keys' common prefix."""
    if a[: key_size(1)] != b[: key_size(1)]:
        return 0
    count = min(num_tokens_in(a), num_tokens_in(b))
    differs = np.frombuffer(a, np.int32, count, NAMESPACE_BYTES) != np.frombuffer(b, np.int32, count, NAMESPACE_BYTES)
    first = int(differs.argmax())
    return first if differs[first] else count
