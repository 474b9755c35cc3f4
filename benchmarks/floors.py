"""The least time that a step takes on a GPU: that of reading its bytes, or of its arithmetic if that is longer."""

import numpy as np

from vattn.workers.batch import Batch
from vattn.workers.spec.model_config import ModelConfig

# What the cards sustain. Both have the same tensor cores and the same power limit.
BYTES_PER_SECOND, FLOPS = {"H100": 3.1e12, "H200": 4.3e12}, 700e12


class Floor:
    """For the families of Llama, Qwen3 and Qwen3.5 in 16 bits. Tokens are taken to choose their experts evenly."""

    def __init__(self, model: ModelConfig, card: str) -> None:
        self._bytes_per_second = BYTES_PER_SECOND[card]
        hidden, delta, moe = model.hidden_size, model.delta, model.moe
        self._moe, self._moe_layers = moe, len(moe.layers) if moe else 0
        attention_layers, q_width = model.layers - (len(delta.layers) if delta else 0), model.heads * model.head_dim
        kv_width, gate_width = 2 * model.kv_heads * model.head_dim, q_width if delta else 0
        # The weights that every token uses, those of one expert in all layers, and the head's.
        self._dense = attention_layers * hidden * (2 * q_width + gate_width + kv_width)
        self._dense += (model.layers - self._moe_layers) * 3 * hidden * model.intermediate_size
        self._expert, self._head, self._state_bytes = 0, hidden * model.vocab_size, 0
        if moe:
            self._dense += self._moe_layers * hidden * (moe.experts + 3 * (moe.shared_size or 0))
            self._expert = self._moe_layers * 3 * hidden * moe.intermediate_size
        if delta:
            values = delta.value_heads * delta.value_dim
            self._dense += len(delta.layers) * hidden * (delta.conv_channels + 2 * values + 2 * delta.value_heads)
            self._state_bytes = len(delta.layers) * values * delta.key_dim * 4
        self._token_bytes, self._pair_flop = attention_layers * kv_width * 2, attention_layers * 4 * q_width

    def expected_experts(self, tokens: int) -> float:
        """How many of a layer's routed experts at least one of the tokens chooses."""
        moe = self._moe
        return moe.experts * (1 - (1 - moe.top_k / moe.experts) ** tokens) if moe else 0

    def seconds(self, batch: Batch) -> float:
        """A shared prefix and each state are read once, and writes count for nothing."""
        tokens, requests = len(batch.token_ids), len(batch.counts)
        cached = batch.lengths.sum() - sum(length * (len(rows) - 1) for length, rows in batch.shared_prefixes)
        weights = self._dense + self._head + self._expert * self.expected_experts(tokens)
        read = 2 * weights + cached * self._token_bytes + requests * self._state_bytes
        active = self._dense + self._expert * (self._moe.top_k if self._moe else 0)
        pairs = np.dot(batch.counts, batch.starts + (batch.counts + 1) / 2)
        flop = 2 * (tokens * active + requests * self._head) + pairs * self._pair_flop
        return float(max(read / self._bytes_per_second, flop / FLOPS))
