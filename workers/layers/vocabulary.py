"""A model's two ends, split over the ranks by token."""

import torch
import torch.nn.functional as F

from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.linear import linear
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import ModelConfig


class Vocabulary:
    """The embedding and the output head, each rank holding the rows of some tokens."""

    def __init__(self, config: ModelConfig, weights: Weights, shard: Shard, embedding: str, head: str) -> None:
        self._shard, self._size = shard, config.vocab_size
        self._rows = -(-config.vocab_size // shard.size)
        self._first = shard.rank * self._rows
        part = range(config.vocab_size)[self._first : self._first + self._rows]

        def load(name: str) -> torch.Tensor:
            rows = weights.empty((self._rows, config.hidden_size))
            rows[len(part) :] = 0
            weights.fill(rows[: len(part)], name, (config.vocab_size, config.hidden_size), part)
            return rows

        # A tied checkpoint may keep its one copy under either name.
        only_head = config.tied_embeddings and weights.has(head) and not weights.has(embedding)
        self.embedding = load(head if only_head else embedding)
        self._head = linear(self.embedding if config.tied_embeddings else load(head), keep=config.tied_embeddings)

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        if self._shard.size == 1:
            return F.embedding(token_ids, self.embedding)
        local = token_ids - self._first
        clamped = local.clamp(0, self._rows - 1)
        return self._shard.all_reduce(F.embedding(clamped, self.embedding) * (clamped == local)[:, None])

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._shard.join_columns(self._head(hidden))[:, : self._size]
