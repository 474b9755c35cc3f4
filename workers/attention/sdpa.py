"""Attention in plain torch, on views of the slots. The CPU's back end, and the oracle for the others."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Spans

MASK_ELEMENTS = 1 << 22  # queries go in blocks, so that a long context needs no huge mask


class TorchSdpa(AttentionBackend):
    """One call a request: a padded batch would have to copy the cache, or read where nothing is mapped."""

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        kv_heads, dim = keys.shape[2:]
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        for req_id, (first, end), length in zip(
            spans.req_ids, pairwise(spans.query_starts), spans.lengths, strict=True
        ):
            k, v = keys[req_id : req_id + 1, :, :length], values[req_id : req_id + 1, :, :length]
            if end - first == 1:  # the heads that share a KV head stand in for queries, so it is read once
                out[first] = F.scaled_dot_product_attention(q[first].view(1, kv_heads, -1, dim), k, v).reshape(-1, dim)
                continue
            block = max(MASK_ELEMENTS // length, 16)
            for start in range(first, end, block):
                stop = min(start + block, end)
                seen = length - (end - stop)
                mask = torch.ones(stop - start, seen, dtype=torch.bool, device=q.device).tril(seen - (stop - start))
                queries = q[None, start:stop].transpose(1, 2)
                result = F.scaled_dot_product_attention(queries, k[:, :, :seen], v[:, :, :seen], mask, enable_gqa=True)
                out[start:stop] = result[0].transpose(0, 1)
        return out
