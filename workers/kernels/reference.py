"""What each kernel computes, in plain torch. A CPU runs these functions, and the tests hold the GPU's to them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.kernels.expert_mlp import CLAMPED_SLOPE, PLAIN_MLP, ExpertMlp, HeldExperts
from vattn.workers.kernels.fp8 import FP8, FP8_MAX
from vattn.workers.kernels.norm_operands import NormedQkv, SumOfNorms
from vattn.workers.spec.model_shape import MoeShape


def rms_norm(x: Tensor, weight: Tensor, eps: float, partial_sums: Tensor | None = None) -> Tensor:
    """`partial_sums` is [count, *x.shape]. If it is given, its sum is first added to x, in place.

    x may be some of the columns of a wider tensor.
    """
    if partial_sums is not None:
        x += partial_sums.sum(0, dtype=torch.float32)
    hidden = x.float()
    return (hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_norm(
    x: Tensor,
    update: Tensor | SumOfNorms,
    weight: Tensor,
    eps: float,
    scale: Tensor | None = None,
    next_weights: Tensor | None = None,
) -> Tensor | None:
    """Add the norm of `update` to x, and multiply the sum by the one number in `scale`, in place.

    An `update` that is a tensor holds partial sums, [any number, *x.shape].
    With `next_weights`, [count, width], it returns the new x's norm by each of those, as [count, *x.shape].
    """
    if isinstance(update, SumOfNorms):
        update = torch.stack([rms_norm(each.float().sum(0), own, eps) for each, own in (update[:2], update[2:])])
    total = x + rms_norm(update.float().sum(0), weight, eps)
    x.copy_(total if scale is None else total * scale)
    return None if next_weights is None else rms_norm(x, next_weights[:, None], eps)


def qk_norm(qkv: Tensor, scales: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm to each head of Q and K, in place. `scales` is [Q's and K's heads, head_dim]."""
    heads = qkv[:, : scales.numel()].unflatten(1, scales.shape)
    heads.copy_(rms_norm(heads, scales, eps))
    return qkv


def sigmoid_mul(gate: Tensor, x: Tensor) -> Tensor:
    """`gate` may be some of the columns of a wider tensor."""
    return (gate.float().sigmoid() * x).to(x.dtype)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def gelu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.gelu(gate, approximate="tanh") * up).to(gate_up.dtype)


def activate(gate_up: Tensor, mlp: ExpertMlp) -> Tensor:
    if mlp.activation != "clamped":
        return gelu_mul(gate_up) if mlp.activation == "gelu" else silu_mul(gate_up)
    gate, up = gate_up[:, ::2].float().clamp(max=mlp.limit), gate_up[:, 1::2].float().clamp(-mlp.limit, mlp.limit)
    return (gate * torch.sigmoid(CLAMPED_SLOPE * gate) * (up + 1)).to(gate_up.dtype)


def cap_logits(logits: Tensor, cap: float) -> None:
    """In place."""
    logits.copy_((logits.float() / cap).tanh() * cap)


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Partial sums of x @ weight.T + bias in float32, [any number, tokens, experts]."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float())[None]


def _summed(logits: Tensor) -> Tensor:
    return logits.sum(0) if logits.dim() == 3 else logits


def select_experts(
    logits: Tensor, top_k: int, renormalize: bool, shared: bool = False, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` likeliest experts, and the weight of each in its output. Both are [tokens, top_k].

    If `shared`, the last column of `logits` is the gate of a shared expert, which is the last expert. Every token gets
    it as one more choice, and its weight is the gate's sigmoid. `scales` has a factor for each other expert's weight.
    `logits` is [tokens, experts], or else the partial sums that `router_logits` returns.
    """
    logits, experts = _summed(logits), logits.shape[-1] - shared
    topk_weights, topk_ids = logits[:, :experts].float().softmax(-1).topk(top_k)
    if renormalize:
        topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
    if scales is not None:
        topk_weights = topk_weights * scales[topk_ids]
    if shared:
        topk_ids = F.pad(topk_ids, (0, 1), value=experts)
        topk_weights = torch.cat([topk_weights, logits[:, experts:].float().sigmoid()], 1)
    return topk_ids, topk_weights


def select_grouped_experts(logits: Tensor, bias: Tensor, moe: MoeShape, shared: bool) -> tuple[Tensor, Tensor]:
    """As `select_experts`, with DeepSeek V3's routing. An expert's weight is its logit's sigmoid.

    The choice goes by that plus `bias`, among the groups whose two best experts have the greatest sum. A shared expert
    has no column in `logits`, and a weight of 1.
    """
    weights = _summed(logits).float().sigmoid()
    scores = (weights + bias).unflatten(1, (moe.groups, -1))
    if moe.top_groups < moe.groups:
        worst = scores.topk(2).values.sum(2).topk(moe.groups - moe.top_groups, largest=False).indices
        scores[torch.arange(len(scores))[:, None], worst] = -torch.inf
    topk_ids = scores.flatten(1).topk(moe.top_k).indices
    topk_weights = weights.gather(1, topk_ids)
    topk_weights *= moe.scale / (topk_weights.sum(1, keepdim=True) + 1e-20 if moe.renormalize else 1)
    return F.pad(topk_ids, (0, int(shared)), value=moe.experts), F.pad(topk_weights, (0, int(shared)), value=1)


def pairs_by_expert(topk_ids: Tensor, held: HeldExperts | None) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each chosen expert on this rank: its index in the weights, and the rows and columns that name it."""
    for expert in topk_ids.unique().tolist():
        index = expert - held.first if held else expert
        if not held or 0 <= index < held.size:
            tokens, rank = torch.where(topk_ids == expert)
            yield index, tokens, rank


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    residual: Tensor | None = None,
    mlp: ExpertMlp = PLAIN_MLP,
) -> Tensor:
    """Each token's weighted sum of its experts' MLPs, added in place to `residual` if that is given.

    `gate_up` is [experts, 2 * inner, width], and `down` is [experts, width, inner]. Experts that `mlp.held` leaves
    to other ranks add nothing.
    """
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, tokens, rank in pairs_by_expert(topk_ids, mlp.held):
        gate_up_bias, down_bias = mlp.biases_of(expert)
        inner = activate(F.linear(x[tokens], gate_up[expert], gate_up_bias), mlp)
        out[tokens] += F.linear(inner, down[expert], down_bias) * topk_weights[tokens, rank, None]
    return out.to(x.dtype) if residual is None else residual.copy_(residual + out)


def rope_and_cache(
    qkv: Tensor | NormedQkv,
    rope: Tensor,
    req_ids: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    rope_positions: Tensor | None = None,
) -> Tensor:
    """Rotate Q and K, write K and V at [req_id, position], and return Q as [tokens, heads, head_dim].

    If `rope` is narrower than a head, only that many of each head's first dimensions are rotated. `qkv` may be some of
    the columns of a wider tensor. `rope_positions` are the tokens' rows of `rope`, if those are not their positions.
    """
    qkv = qk_norm(qkv.qkv.clone(), qkv.scales, qkv.eps) if isinstance(qkv, NormedQkv) else qkv
    kv_heads, head_dim = keys.shape[2:]
    heads = qkv.unflatten(1, (-1, head_dim))
    q_heads = heads.shape[1] - 2 * kv_heads
    cos, sin = rope[positions if rope_positions is None else rope_positions, None].chunk(2, dim=-1)
    x1, x2, rest = heads[:, : q_heads + kv_heads].tensor_split([rope.shape[1] // 2, rope.shape[1]], dim=-1)
    rotated = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest], dim=-1).to(qkv.dtype)
    for cache, new in ((keys, rotated[:, q_heads:]), (values, heads[:, q_heads + kv_heads :])):
        if new.numel():
            cache[req_ids, positions] = new.clamp(-FP8_MAX, FP8_MAX).to(FP8) if cache.dtype == FP8 else new
    return rotated[:, :q_heads]


def latent_rope_and_cache(
    q: Tensor,
    kv: Tensor,
    norm: Tensor,
    eps: float,
    rope: Tensor,
    interleaved: bool,
    req_ids: Tensor,
    positions: Tensor,
    keys: Tensor,
    to_keys: Tensor,
    q_scale: float,
    absorbs: bool,
) -> Tensor:
    """Write each token's vector at [req_id, position]: its rotated key, and then its normed latent vector.

    q is [tokens, heads, plain_dim + rope_dim]. `kv` has the latent vector first and the key second, and may be some of
    the columns of a wider tensor. Returns the absorbed queries, [tokens, heads, rope_dim + rank], times `q_scale`.
    Unless it `absorbs`, only their rotated part is filled in.
    """
    cos, sin = rope[positions, None].chunk(2, dim=-1)
    latent, key = kv.tensor_split([len(norm)], 1)

    def rotated(x: Tensor) -> Tensor:
        x1, x2 = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1)

    out, rope_dim = q.new_empty(*q.shape[:2], kv.shape[1]), rope.shape[1]
    out[:, :, :rope_dim] = rotated(q[:, :, -rope_dim:]) * q_scale
    keys[req_ids, positions] = torch.cat([rotated(key[:, None]).to(kv.dtype), rms_norm(latent, norm, eps)[:, None]], 2)
    if absorbs:
        latent_absorb(q, to_keys, q_scale, out)
    return out


def latent_absorb(q: Tensor, to_keys: Tensor, q_scale: float, out: Tensor) -> None:
    """Fill in the part of the absorbed queries that is not rotated. `to_keys` is [heads, plain_dim, rank]."""
    plain_dim, rank = to_keys.shape[1:]
    out[:, :, -rank:].transpose(0, 1).baddbmm_(q[:, :, :plain_dim].transpose(0, 1), to_keys, beta=0, alpha=q_scale)


def latent_to_values(attended: Tensor, to_values: Tensor, out: Tensor) -> None:
    """From the absorbed form's result, [tokens, heads, rank], to [tokens, heads, value_dim]. Both are contiguous."""
    torch.bmm(attended.transpose(0, 1), to_values.mT, out=out.transpose(0, 1))


def max_logit(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's greatest logit, and the first token that has it. If a row has a NaN, its logit is not finite."""
    max_logits, tokens = logits.max(-1)
    return max_logits, tokens


def _fmix32(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64."""
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ (x >> 16)


def sample(logits: Tensor, min_logit: Tensor, temperature: Tensor, top_p: Tensor, noise_keys: Tensor) -> Tensor:
    """Samples a token for each row of [rows, vocabulary], among those in its nucleus that reach its `min_logit`.

    A token is in the nucleus if the likelier ones hold less than top_p. The method is the Gumbel-max trick, with
    noise that depends only on the token and the row's two keys. At temperature 0 the result is the likeliest token.
    """
    max_logits, tokens = logits.max(-1)
    rows = temperature.nonzero()[:, 0]
    logits, top_p, keys = logits[rows].float(), top_p[rows, None], noise_keys[rows].long()
    scaled = (logits - max_logits[rows, None]) / temperature[rows, None]
    scaled.masked_fill_(logits < min_logit[rows, None], -torch.inf)
    if (top_p < 1).any():
        ordered = scaled.sort(descending=True).values
        likelier = ordered.softmax(-1).cumsum(-1)[:, :-1]
        last = ((likelier < top_p) | (top_p >= 1)).sum(-1, keepdim=True)
        scaled.masked_fill_(scaled < ordered.gather(1, last), -torch.inf)
    bits = _fmix32(_fmix32(torch.arange(logits.shape[1], device=logits.device) + keys[:, :1]) ^ keys[:, 1:])
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    tokens[rows] = (scaled - (-torch.log1p(-uniform)).log()).argmax(-1)
    return tokens
