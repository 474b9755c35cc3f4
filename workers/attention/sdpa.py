"""Attention in plain torch, on views of the slots. The CPU's back end, and the reference for the others."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Scores, Spans

MASK_ELEMENTS = 1 << 22  # queries go in blocks, so that a long context needs no huge mask


def attend_one(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, window: int | None = None, scores: Scores | None = None
) -> None:
    """One request, whose queries are its last tokens. All are [tokens, heads or kv_heads, head_dim]."""
    if window:
        k, v = k[-(len(q) + window - 1) :], v[-(len(q) + window - 1) :]
    (count, _, dim), (length, kv_heads, _) = q.shape, k.shape
    k, v = k[None].transpose(1, 2), v[None].transpose(1, 2)
    if count == 1 and not scores:  # the heads that share a KV head stand in for queries, so it is read once
        out[0] = F.scaled_dot_product_attention(q.view(1, kv_heads, -1, dim), k, v).flatten(0, 2)
        return
    block = max(MASK_ELEMENTS // length // (q.shape[1] if scores else 1), 16)
    for start in range(0, count, block):
        rows = min(block, count - start)
        seen = length - count + start + rows
        mask = torch.ones(rows, seen, dtype=torch.bool, device=q.device).tril(seen - rows)
        if window:
            mask = mask.triu(seen - rows - window + 1)
        queries = q[None, start : start + rows].transpose(1, 2)
        if scores:
            result = _with_adjusted_scores(queries[0], k[0, :, :seen], v[0, :, :seen], mask, scores)
        else:
            result = F.scaled_dot_product_attention(queries, k[:, :, :seen], v[:, :, :seen], mask, enable_gqa=True)[0]
        out[start : start + rows] = result.transpose(0, 1)


def _with_adjusted_scores(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scores: Scores) -> Tensor:
    """The tensors are [heads or kv_heads, tokens, head_dim]."""
    logits = torch.einsum("kgqd,ktd->kgqt", q.float().unflatten(0, (len(k), -1)), k.float()) * q.shape[2] ** -0.5
    if scores.softcap:
        logits = scores.softcap * torch.tanh(logits / scores.softcap)
    log_sum = logits.masked_fill_(~mask, -torch.inf).logsumexp(3, keepdim=True)
    if scores.sinks is not None:
        log_sum = log_sum.logaddexp(scores.sinks.view(len(k), -1, 1, 1))
    return torch.einsum("kgqt,ktd->kgqd", (logits - log_sum).exp(), v.float()).flatten(0, 1)


class TorchSdpa(AttentionBackend):
    """One call a request: a padded batch would have to copy the cache, or read where nothing is mapped."""

    slides = adjusts_scores = reads_latents = True

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
        out = q.new_empty(*q.shape[:2], values.shape[3])
        for req_id, (first, end), length in zip(
            spans.req_ids, pairwise(spans.query_starts), spans.lengths, strict=True
        ):
            k, v = keys[req_id, :length], values[req_id, :length]
            attend_one(q[first:end], k, v, out[first:end], spans.window, spans.scores)
        return out
