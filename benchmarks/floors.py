"""The least time that a step takes on a GPU: that of reading its bytes, or of its arithmetic if that is longer."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from vattn.workers.batch import Batch
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.transfer import Ints

# What the cards sustain. Both have the same tensor cores and the same power limit.
BYTES_PER_SECOND, FLOPS = {"H100": 3.1e12, "H200": 4.3e12}, 700e12


class AttentionLayer(NamedTuple):
    weights: int
    token_bytes: int  # in the cache
    pair_flop: int  # for a query and a key, in all heads
    window: int | None


def _attention(model: ModelConfig, layer: int) -> AttentionLayer:
    shape, hidden, window = model.at_layer(layer), model.hidden_size, model.windows[layer]
    if latent := model.latent:  # Its arithmetic is that of the expanded form, which has the less.
        keys, values = model.heads * (latent.plain_dim + shape.head_dim), model.heads * latent.value_dim
        cached, q = latent.kv_rank + shape.head_dim, latent.q_rank * (hidden + keys) if latent.q_rank else hidden * keys
        expansion = latent.kv_rank * (model.heads * latent.plain_dim + values)
        return AttentionLayer(q + hidden * (cached + values) + expansion, 2 * cached, 2 * (keys + values), window)
    q, k = model.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    gate, v = q if model.delta else 0, 0 if model.settings.get("attention_k_eq_v") and not window else k
    return AttentionLayer(hidden * (2 * q + gate + k + v), 4 * k, 4 * q, window)


class Floor:
    """For the shapes in this folder, with a cache in 16 bits. Tokens are taken to choose their experts evenly."""

    def __init__(self, model: ModelConfig, card: str) -> None:
        self._bytes_per_second = BYTES_PER_SECOND[card]
        hidden, delta, moe = model.hidden_size, model.delta, model.moe
        self._moe, moe_layers = moe, len(moe.layers) if moe else 0
        self._attention = [_attention(model, n) for n in range(model.layers) if not (delta and n in delta.layers)]
        mlp_layers = model.layers - (0 if model.architecture.startswith("Gemma4") else moe_layers)
        mixers, self._state_bytes = sum(layer.weights for layer in self._attention), 0
        if delta:
            values = delta.value_heads * delta.value_dim
            mixers += len(delta.layers) * hidden * (delta.conv_channels + 2 * values + 2 * delta.value_heads)
            self._state_bytes = len(delta.layers) * values * delta.key_dim * 4
        mlps, routers, self._expert = mlp_layers * 3 * hidden * model.intermediate_size, 0, 0
        if moe:
            mlps += moe_layers * 3 * hidden * (moe.shared_size or 0)
            routers, self._expert = moe_layers * hidden * moe.experts, moe_layers * 3 * hidden * moe.intermediate_size

        def size(name: str) -> float:
            """The bytes of a weight in such a matrix."""
            return ((model.quantization and model.quantization.bits_in_memory(f"model.layers.0.{name}")) or 16) / 8

        # `_dense` has the weights that every token uses, and `_expert` those of one expert in all layers.
        self._dense, self._head = mixers + mlps + routers, hidden * model.vocab_size
        self._dense_bytes = mixers * size("self_attn.q_proj") + mlps * size("mlp.up_proj") + 2 * (routers + self._head)
        self._expert_bytes = self._expert * size("mlp.experts.0.up_proj")

    def expected_experts(self, tokens: int) -> float:
        """How many of a layer's routed experts at least one of the tokens chooses."""
        moe = self._moe
        return moe.experts * (1 - (1 - moe.top_k / moe.experts) ** tokens) if moe else 0

    def seconds(self, batch: Batch) -> float:
        """A shared prefix and each state are read once, and writes count for nothing."""
        tokens, requests = len(batch.token_ids), len(batch.counts)
        read = self._dense_bytes + self._expert_bytes * self.expected_experts(tokens) + requests * self._state_bytes
        active = self._dense + self._expert * (self._moe.top_k if self._moe else 0)
        flop = 2.0 * (tokens * active + requests * self._head)
        for (_, token_bytes, pair_flop, window), layers in Counter(self._attention).items():
            read += layers * token_bytes * _tokens_read(batch, window)
            flop += layers * pair_flop * (_pairs(batch.lengths, window) - _pairs(batch.starts, window))
        return float(max(read / self._bytes_per_second, flop / FLOPS))


def _tokens_read(batch: Batch, window: int | None) -> int:
    if window:
        return int(np.minimum(batch.lengths, batch.counts + window - 1).sum())
    return int(batch.lengths.sum()) - sum(length * (len(rows) - 1) for length, rows in batch.shared_prefixes)


def _pairs(lengths: Ints, window: int | None) -> float:
    """The pairs of a query and a key in whole sequences of these lengths."""
    seen = np.minimum(lengths, window) if window else lengths
    return float(np.dot(seen, lengths - (seen - 1) / 2))
