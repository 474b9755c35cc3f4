"""Attention both ways inside an image, as in Gemma 3.

The back ends are causal, so an image's rows are computed again once they have run. A slot is contiguous, so that needs
only torch's plain attention on a slice of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from vattn.workers.attention.backend import Scores, Spans
from vattn.workers.attention.group import AttentionGroup
from vattn.workers.attention.inputs import DecodeInputs
from vattn.workers.vision.tower import ATTENTION_KERNELS


class ImageSpan(NamedTuple):
    """The tokens of one image that a step computes. They reach to the image's end."""

    req_id: int
    rows: slice  # among the step's tokens
    end: int  # the position after the image


@dataclass(frozen=True, kw_only=True)
class GroupWithImages(AttentionGroup):
    images: Sequence[ImageSpan]

    def attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: Spans | None,
        decode: DecodeInputs[Tensor] | None,
        mixed: bool,
        scores: Scores | None = None,
    ) -> Tensor:
        assert scores is None, "an image's rows would lose them"
        out = super().attend(q, keys, values, spans, decode, mixed)
        if not spans:  # The last layer has only each chunk's last token, which sees all of its image anyway.
            return out
        with sdpa_kernel(ATTENTION_KERNELS):
            for req_id, rows, end in self.images:
                out[rows] = self._attend_to_all(q[rows], keys[req_id, :end], values[req_id, :end])
        return out

    def _attend_to_all(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The queries are the last of these tokens. A sliding window still limits how far back each one sees."""
        count, kv_heads, mask = len(q), k.shape[1], None
        if self.window:
            k, v = k[-(count + self.window - 1) :], v[-(count + self.window - 1) :]
            mask = torch.ones(count, len(k), dtype=torch.bool, device=q.device).triu(len(k) - count - self.window + 1)
            mask = mask.repeat(q.shape[1] // kv_heads, 1)
        # They are copied, since a kernel may read past their end, where nothing is mapped. The cache may be in FP8.
        k, v = (each.to(q.dtype, copy=True).transpose(0, 1)[None] for each in (k, v))
        # The heads that share a KV head count as more queries of one head.
        out = F.scaled_dot_product_attention(q.transpose(0, 1).reshape(1, kv_heads, -1, q.shape[2]), k, v, mask)
        return out.reshape(-1, count, q.shape[2]).transpose(0, 1)
