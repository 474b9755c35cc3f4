"""What each kernel computes, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.kernels.fp8 import FP8, FP8_MAX


def rms_norm(x: Tensor, weight: Tensor, eps: float, partial_sums: Tensor | None = None) -> Tensor:
    """Any `partial_sums`, [partial_sums, *x.shape], are first added to x in place."""
    if partial_sums is not None:
        x += partial_sums.sum(0, dtype=torch.float32)
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def qk_norm(qkv: Tensor, scales: Tensor, eps: float) -> Tensor:
    """In place: the norm over each of a token's first heads. `scales` is [those heads, head_dim]."""
    heads = qkv[:, : scales.numel()].unflatten(1, scales.shape)
    heads.copy_(rms_norm(heads, scales, eps))
    return qkv


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def gelu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.gelu(gate, approximate="tanh") * up).to(gate_up.dtype)


def select_experts(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's `count` likeliest experts, and their topk_weights of its result. Both are [tokens, count]."""
    topk_weights, topk_ids = logits.float().softmax(-1).topk(top_k)
    return topk_ids, topk_weights / topk_weights.sum(-1, keepdim=True) if renormalize else topk_weights


def fused_moe(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """gate_up is [experts, 2 * inner, width], and down is [experts, width, inner]."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, nth = torch.where(topk_ids == expert)
        inner = silu_mul(F.linear(x[tokens], gate_up[expert]))
        out[tokens] += F.linear(inner, down[expert]) * topk_weights[tokens, nth, None]
    return out.to(x.dtype)


def rope_and_cache(
    qkv: Tensor, rope: Tensor, req_ids: Tensor, positions: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Rotate Q and K, write K and V at [req_id, position], and return Q as [tokens, heads, head_dim]."""
    kv_heads, head_dim = keys.shape[2:]
    heads = qkv.unflatten(1, (-1, head_dim))
    cos, sin = rope[positions, None].chunk(2, dim=-1)
    low, high = heads[:, :-kv_heads].chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
    for cache, new in ((keys, rotated[:, -kv_heads:]), (values, heads[:, -kv_heads:])):
        cache[req_ids, positions] = new.clamp(-FP8_MAX, FP8_MAX).to(FP8) if cache.dtype == FP8 else new
    return rotated[:, :-kv_heads]


def max_logit(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's greatest logit, which is not finite if any is NaN, and its first token that has it."""
    tops, tokens = logits.max(-1)
    return tops, tokens


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64."""
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ (x >> 16)


def sample(logits: Tensor, min_logit: Tensor, temperature: Tensor, top_p: Tensor, noise_keys: Tensor) -> Tensor:
    """A token for each row of [rows, vocabulary], from those that reach the row's min_logit and its nucleus.

    A token is in the nucleus if the likelier ones hold less than top_p. The draw is the Gumbel-max trick, with
    noise that depends only on the token and the row's two keys. At temperature 0 it is the likeliest token.
    """
    top, tokens = logits.max(-1)
    rows = temperature.nonzero()[:, 0]
    logits, top_p, keys = logits[rows].float(), top_p[rows, None], noise_keys[rows].long()
    scaled = (logits - top[rows, None]) / temperature[rows, None]
    scaled.masked_fill_(logits < min_logit[rows, None], -torch.inf)
    if (top_p < 1).any():
        ordered = scaled.sort(descending=True).values
        likelier = ordered.softmax(-1).cumsum(-1)[:, :-1]
        last = ((likelier < top_p) | (top_p >= 1)).sum(-1, keepdim=True)
        scaled.masked_fill_(scaled < ordered.gather(1, last), -torch.inf)
    bits = _scramble(_scramble(torch.arange(logits.shape[1], device=logits.device) + keys[:, :1]) ^ keys[:, 1:])
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    tokens[rows] = (scaled - (-torch.log1p(-uniform)).log()).argmax(-1)
    return tokens
