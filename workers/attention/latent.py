"""Multi-head latent attention, as in DeepSeek V3.

The cache holds one vector for a token: a small key with RoPE, and the latent vector from which two matrices would make
each head's remaining key and its value. In the *absorbed* form, those matrices are applied to the queries and to the
outputs instead. That is attention with one KV head, whose value is the latent vector, so it reads the least memory.
Prefill is bound by arithmetic, and mostly takes the form in expansion.py.
"""

from typing import NamedTuple

from torch import Tensor

from vattn.workers.kernels.dispatch import Kernels
from vattn.workers.kernels.norm_operands import NormedQkv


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


Qkv = Tensor | NormedQkv | LatentQkv


def rotate_and_cache(
    kernels: Kernels, qkv: LatentQkv, rope: Tensor, req_ids: Tensor, positions: Tensor, keys: Tensor, absorbs: bool
) -> Tensor:
    """Write the cache, and return the absorbed queries. Unless it `absorbs`, they have only their rotated part."""
    q, kv, (to_keys, _, norm, eps, interleaved, q_scale) = qkv
    places = req_ids, positions, keys
    return kernels.latent_rope_and_cache(q, kv, norm, eps, rope, interleaved, *places, to_keys, q_scale, absorbs)
