"""Layers that are split over the ranks of a tensor-parallel group."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from vattn.workers.models.config import ModelConfig
from vattn.workers.models.weights import Weights
from vattn.workers.shard import Shard


class Linear:
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, reduce_over: Shard | None = None, keep: bool = False
    ) -> None:
        """`weight` is [out, in]. Unless told to `keep` it, a CPU holds a rearranged copy in its place."""
        # Torch gives float32 to its BLAS, which is two to three times slower than oneDNN on AMD processors.
        self._one_dnn = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, None) if self._one_dnn and not keep else weight
        self._bias, self._reduce_over = bias, reduce_over

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._one_dnn:
            y: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        else:
            y = F.linear(x, self._weight, self._bias)
        return self._reduce_over.all_reduce(y) if self._reduce_over else y


def split_outputs(weights: Weights, inputs: int, parts: dict[str, tuple[int, range]], bias: bool) -> Linear:
    """Several projections of one input as one matmul. `parts` gives each one's outputs: all, and this rank's."""
    sizes = [len(part) for _, part in parts.values()]

    def joined(kind: str, *columns: int) -> torch.Tensor:
        whole = weights.empty((sum(sizes), *columns))
        for rows, (name, (total, part)) in zip(whole.split(sizes), parts.items(), strict=True):
            weights.fill(rows, f"{name}.{kind}", (total, *columns), part)
        return whole

    return Linear(joined("weight", inputs), joined("bias") if bias else None)


def split_inputs(weights: Weights, name: str, shape: tuple[int, int], part: range, bias: bool, shard: Shard) -> Linear:
    """A projection of this rank's `part` of the inputs; the ranks' results are summed."""
    once = weights.get(f"{name}.bias", shape[:1]) if bias and shard.rank == 0 else None
    return Linear(weights.get(f"{name}.weight", shape, part, dim=1), once, shard)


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
        self._head = Linear(self.embedding if config.tied_embeddings else load(head), None, keep=config.tied_embeddings)

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        if self._shard.size == 1:
            return F.embedding(token_ids, self.embedding)
        local = token_ids - self._first
        clamped = local.clamp(0, self._rows - 1)
        return self._shard.all_reduce(F.embedding(clamped, self.embedding) * (clamped == local)[:, None])

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._shard.join_columns(self._head(hidden))[:, : self._size]


def rope_table(rope: dict[str, Any], head_dim: int, positions: int, device: torch.device) -> torch.Tensor:
    """[positions, head_dim] in float32: each position's cosines, then its sines."""
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope["rope_type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Waves that turn often within the original context stay; slow ones are stretched; those between blend.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept)
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1)
