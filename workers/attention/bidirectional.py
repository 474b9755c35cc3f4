"""An encoder's attention: each token sees all of its own request. Requests lie end to end, and nothing is cached."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class BidirectionalAttention:
    starts: list[int]  # of each request among the step's tokens, and then their end
    cu_seqlens: Tensor  # the same, as int32 on the device
    max_length: int

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is [tokens, heads, head_dim]. The result is [tokens, heads * head_dim]."""
        if q.is_cuda and q.dtype != torch.float32 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256:
            return self._flash(q, k, v).flatten(1)
        out = q.new_empty(q.shape)
        for start, end in pairwise(self.starts):
            queries, keys, values = (x[None, start:end].transpose(1, 2) for x in (q, k, v))
            out[start:end] = F.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1)
        return out.flatten(1)

    def _flash(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The FlashAttention-2 that is built into torch."""
        bounds = self.cu_seqlens, self.cu_seqlens, self.max_length, self.max_length
        out: Tensor = torch.ops.aten._flash_attention_forward(
            q, k, v, *bounds, dropout_p=0.0, is_causal=False, return_debug_mask=False
        )[0]
        return out
