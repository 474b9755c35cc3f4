"""Multi-head latent attention, as in DeepSeek V3.

The cache holds one vector for a token: a small key with RoPE, and the latent vector from which two matrices would make
each head's remaining key and its value. In the *absorbed* form, those matrices are applied to the queries and to the
outputs instead. That is attention with one KV head, whose value is the latent vector, so it reads the least memory.
Prefill is bound by arithmetic, and mostly takes the form in expansion.py.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.kernels.dispatch import Kernels


class LatentWeights(NamedTuple):
    to_keys: Tensor  # [heads, plain_dim, rank]
    to_values: Tensor  # [heads, value_dim, rank]
    norm: Tensor  # [rank]: the weight of the latent vector's norm
    eps: float
    interleaved: bool  # whether the two dimensions that RoPE rotates together are stored side by side
    q_scale: float  # for the absorbed queries, since attention divides by the square root of the cached vector's size


class LatentQkv(NamedTuple):
    """What such a layer gives to attention in place of Q, K and V."""

    q: Tensor  # [tokens, heads, plain_dim + rope_dim]
    kv: Tensor  # [tokens, rank + rope_dim], before the norm and RoPE
    weights: LatentWeights


Qkv = Tensor | LatentQkv


def rotate_and_cache(
    kernels: Kernels, qkv: LatentQkv, rope: Tensor, req_ids: Tensor, positions: Tensor, keys: Tensor
) -> Tensor:
    """Write the cache. Returns the absorbed queries, [tokens, heads, rope_dim + rank], with only their rotated part."""
    q, kv, weights = qkv
    rope_dim, queries = rope.shape[1], q.new_empty(*q.shape[:2], kv.shape[1])
    kernels.latent_rope_and_cache(
        q[:, :, -rope_dim:],
        kv,
        weights.norm,
        weights.eps,
        rope,
        weights.interleaved,
        req_ids,
        positions,
        keys,
        queries[:, :, :rope_dim],
        weights.q_scale,
    )
    return queries


def absorb(q: Tensor, weights: LatentWeights, queries: Tensor) -> None:
    """Fill in the rest of the absorbed `queries`, from the same rows of a `LatentQkv`'s q."""
    plain_dim, rank = weights.to_keys.shape[1:]
    by_head = queries[:, :, -rank:].transpose(0, 1)
    by_head.baddbmm_(q[:, :, :plain_dim].transpose(0, 1), weights.to_keys, beta=0, alpha=weights.q_scale)


def to_values(attended: Tensor, weights: LatentWeights, out: Tensor) -> None:
    """From the absorbed form's result, [tokens, heads, rank], to [tokens, heads, value_dim]."""
    torch.bmm(attended.transpose(0, 1), weights.to_values.mT, out=out.transpose(0, 1))
