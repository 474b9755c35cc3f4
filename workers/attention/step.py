"""One step's attention, as a model's layers call it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Spans
from vattn.workers.kernels.dispatch import Kernels
from vattn.workers.transfer import Ints

if TYPE_CHECKING:
    from vattn.workers.attention.decode import SplitKvDecode


Window = int | None


def named_for(window: Window, tables: dict[str, Ints]) -> dict[str, Ints]:
    """Each window has tables of its own, and a step's inputs hold them all."""
    return {f"{name}/{window}": table for name, table in tables.items()} if window else tables


def tables_of(window: Window, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `named_for`."""
    if not window:
        return inputs
    suffix = f"/{window}"
    return {name.removesuffix(suffix): table for name, table in inputs.items() if name.endswith(suffix)}


@dataclass(frozen=True)
class Attention:
    """What is the same at every step. The lists go by layer."""

    keys: list[Tensor]
    values: list[Tensor]
    ropes: list[Tensor]
    windows: Sequence[Window]
    kernels: Kernels
    backend: AttentionBackend
    decode: "dict[Window, SplitKvDecode]"  # empty on a CPU


@dataclass(frozen=True)
class StepAttention:
    """The step's tokens are those of its spans, then the rows that the decode kernel takes, then any padding."""

    fixed: Attention
    spans: dict[Window, Spans]  # empty if the decode kernel takes all
    inputs: dict[str, Tensor]  # "req_ids" and "positions" of each token, and the decode kernel's tables
    # If only each request's last token is wanted, the last layer needs nothing of the others but their K and V.
    # Then: "kept", the indices of those tokens, and the decode kernel's tables for them.
    last_layer: dict[str, Tensor] | None = None

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """[tokens, (heads + 2 * kv_heads) * head_dim] to [tokens that are kept, heads * head_dim]."""
        fixed, tables = self.fixed, self.inputs
        keys, values, rope, window = fixed.keys[layer], fixed.values[layer], fixed.ropes[layer], fixed.windows[layer]
        spans, decode = self.spans.get(window), fixed.decode.get(window)
        q = fixed.kernels.rope_and_cache(qkv, rope, tables["req_ids"], tables["positions"], keys, values)
        if decode and self.last_layer and layer == len(fixed.keys) - 1:
            q, spans, tables = self.kept(layer, q), None, self.last_layer
        tables = tables_of(window, tables)
        spare = [tables["spare"]] if "spare" in tables else []  # only ever for `HopperPrefill`
        out = fixed.backend.attend(q, keys, values, spans, *spare).contiguous() if spans else torch.empty_like(q)
        if decode and "lanes" in tables:
            decode(q, keys, values, out, tables, fresh=bool(self.spans))
        return (out if decode else self.kept(layer, out)).flatten(1)

    def kept(self, layer: int, x: Tensor) -> Tensor:
        """The rows of x that go on after this layer's attention."""
        return x[self.last_layer["kept"]] if self.last_layer and layer == len(self.fixed.keys) - 1 else x
