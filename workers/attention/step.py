"""One step's attention, as a model's layers call it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Spans
from vattn.workers.kernels import Kernels

if TYPE_CHECKING:
    from vattn.workers.attention.decode import SplitKvDecode


@dataclass(frozen=True)
class Attention:
    """What is the same at every step."""

    keys: list[Tensor]
    values: list[Tensor]
    rope: Tensor
    kernels: Kernels
    backend: AttentionBackend
    decode: "SplitKvDecode | None"


@dataclass(frozen=True)
class StepAttention:
    """The step's tokens are those of its spans, followed by the rows that the decode kernel takes."""

    fixed: Attention
    spans: Spans | None
    inputs: dict[str, Tensor]  # "req_ids" and "positions" of each token, and the decode kernel's tables

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """[tokens, (heads + 2 * kv_heads) * head_dim] to [tokens, heads * head_dim]."""
        fixed, inputs = self.fixed, self.inputs
        keys, values = fixed.keys[layer], fixed.values[layer]
        q = fixed.kernels.rope_and_cache(qkv, fixed.rope, inputs["req_ids"], inputs["positions"], keys, values)
        out = fixed.backend.attend(q, keys, values, self.spans).contiguous() if self.spans else torch.empty_like(q)
        first = self.spans.query_starts[-1] if self.spans else 0
        if fixed.decode and first < len(q):
            fixed.decode(q[first:], keys, values, out[first:], inputs)
        return out.flatten(1)
