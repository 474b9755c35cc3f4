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
    # If only each request's last token is wanted, the last layer needs nothing of the others but their K and V.
    # Then: "kept", the indices of those tokens, and the decode kernel's tables for them.
    last_layer: dict[str, Tensor] | None = None

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """[tokens, (heads + 2 * kv_heads) * head_dim] to [tokens that are kept, heads * head_dim]."""
        fixed, spans, tables = self.fixed, self.spans, self.inputs
        keys, values = fixed.keys[layer], fixed.values[layer]
        q = fixed.kernels.rope_and_cache(qkv, fixed.rope, tables["req_ids"], tables["positions"], keys, values)
        if fixed.decode and self.last_layer and layer == len(fixed.keys) - 1:
            q, spans, tables = self.kept(layer, q), None, self.last_layer
        out = fixed.backend.attend(q, keys, values, spans).contiguous() if spans else torch.empty_like(q)
        first = spans.query_starts[-1] if spans else 0
        if fixed.decode and first < len(q):
            fixed.decode(q[first:], keys, values, out[first:], tables)
        return (out if fixed.decode else self.kept(layer, out)).flatten(1)

    def kept(self, layer: int, x: Tensor) -> Tensor:
        """The rows of x that go on after this layer's attention."""
        return x[self.last_layer["kept"]] if self.last_layer and layer == len(self.fixed.keys) - 1 else x
