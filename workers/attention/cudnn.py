"""The cuDNN attention that is built into torch. It builds a plan for every new shape, so it suits long prompts."""

from itertools import pairwise

import torch
from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Spans
from vattn.workers.attention.sdpa import attend_one

MIN_TOKENS = 16  # cuDNN refuses some shapes with fewer tokens


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """The inputs are [tokens, heads, head_dim]. Returns the result, and the log of its softmax's denominator."""
    heads_first = [x[None].transpose(1, 2) for x in (q, k, v)]
    out, log_sum, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*heads_first, None, True, 0.0, causal)
    return out[0].transpose(0, 1), log_sum.reshape(q.shape[1], -1, 1).transpose(0, 1)


class TorchCudnn(AttentionBackend):
    """Its causal mask starts at the first key, so a chunk and the context before it are two calls."""

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
        out = torch.empty_like(q)
        for req_id, (first, end), length in zip(
            spans.req_ids, pairwise(spans.query_starts), spans.lengths, strict=True
        ):
            queries, k, v = q[first:end], keys[req_id, :length], values[req_id, :length]
            context = length - len(queries)
            if len(queries) < MIN_TOKENS or 0 < context < MIN_TOKENS:
                attend_one(queries, k, v, out[first:end])
                continue
            result, log_sum = _attend(queries, k[context:], v[context:], causal=True)
            if context:
                earlier, earlier_log_sum = _attend(queries, k[:context], v[:context], causal=False)
                result = torch.lerp(result.float(), earlier.float(), torch.sigmoid(earlier_log_sum - log_sum))
            out[first:end] = result
        return out
