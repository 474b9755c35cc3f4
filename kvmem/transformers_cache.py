"""A transformers `Cache` on virtual tensors. Nothing else in `kvmem` imports this module, or transformers."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

from vattn.kvmem.cache import KVCache


class _Store:
    """All the layers' memory. A batch's rows grow together, so they share one slot, with all their heads in a token."""

    def __init__(self, layers: int, max_tokens: int) -> None:
        self._layers, self.max_tokens = layers, max_tokens
        self.cache: KVCache | None = None
        self._signature: tuple[Any, ...] = ()
        self._req_id = self._length = 0

    def views(self, layer: int, like: torch.Tensor, length: int) -> list[torch.Tensor]:
        """A layer's K and V, each [batch, kv_heads, length, head_dim] as `like` is."""
        if length > self.max_tokens:
            raise ValueError(f"The cache can grow to {self.max_tokens} tokens, not {length}. Raise its max_tokens.")
        batch, heads, _, head_dim = like.shape
        signature = (batch, heads, head_dim, like.dtype, like.device)
        if self.cache is None:
            with torch.inference_mode(False):  # or it could be written in inference mode only
                self.cache = KVCache(
                    layers=self._layers,
                    kv_heads=batch * heads,
                    head_dim=head_dim,
                    max_requests=1,
                    max_tokens=self.max_tokens,
                    dtype=like.dtype,
                    device=like.device,
                    layout="per-layer",  # some of torch's kernels index with int32, which wider strides would overflow
                    eager_allocation=False,
                )
            self._signature, self._req_id, self._length = signature, self.cache.take(), 0
        if signature != self._signature:
            raise ValueError(
                f"The cache holds (batch, kv_heads, head_dim, dtype, device) {self._signature}, but layer {layer} "
                f"gave it {signature}. All layers must be alike, and another batch needs reset() first."
            )
        if length > self._length:
            self.cache.step({self._req_id: length})
            self._length = length
        planes = self.cache.keys[layer], self.cache.values[layer]
        return [plane[self._req_id, :length].unflatten(1, (batch, heads)).permute(1, 2, 0, 3) for plane in planes]


class _Layer(DynamicLayer):
    """Its `keys` and `values` are views of the store, so the inherited methods that read or shorten them work."""

    def __init__(self, store: _Store, index: int) -> None:
        super().__init__()
        self._store, self._index = store, index

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if keys.shape != values.shape:
            raise ValueError(f"K and V must have one shape, but they are {keys.shape} and {values.shape}.")
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.get_seq_length()
        self.keys, self.values = self._store.views(self._index, keys, start + keys.shape[2])
        self.keys[:, :, start:], self.values[:, :, start:] = keys.detach(), values.detach()
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for states in (self.keys, self.values) if self.get_seq_length() else ():
            states.copy_(states[beam_idx.to(states.device)])


class VirtualCache(Cache):
    """For `past_key_values`. It maps pages as it grows, and gives them back when it is reset or dropped.

    Tensors taken from it are views of those pages: clone any that must outlive it.
    """

    def __init__(self, config: Any, max_tokens: int | None = None) -> None:
        self._config, text = config, config.get_text_config(decoder=True)
        max_tokens = getattr(text, "max_position_embeddings", None) if max_tokens is None else max_tokens
        if max_tokens is None:
            raise ValueError("The model's config has no max_position_embeddings; give max_tokens.")
        self._store = _Store(text.num_hidden_layers, max_tokens)
        super().__init__(layers=[_Layer(self._store, index) for index in range(text.num_hidden_layers)])

    @property
    def mapped_bytes(self) -> int:
        return self._store.cache.mapped_bytes if self._store.cache else 0

    def reset(self) -> None:
        self.__dict__ = VirtualCache(self._config, self._store.max_tokens).__dict__

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.get_seq_length():
            self.batch_select_indices(torch.arange(len(self.layers[0].keys)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.__dict__ = self._copy(indices).__dict__

    def __deepcopy__(self, _: Any) -> "VirtualCache":
        """Torch would copy a view's whole storage, mapped or not."""
        return self._copy(slice(None))

    def _copy(self, rows: torch.Tensor | slice) -> "VirtualCache":
        other = VirtualCache(self._config, self._store.max_tokens)
        for index, layer in enumerate(self.layers):
            if layer.get_seq_length():
                other.update(layer.keys[rows], layer.values[rows], index)
        return other
