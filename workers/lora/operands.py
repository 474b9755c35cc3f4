"""What the LoRA kernels read, and their definition in plain torch."""

from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from vattn.workers.kernels import reference
from vattn.workers.transfer import Ints

TILE_TOKENS = 16

Activation = Literal["silu", "gelu"]


class LoraOperands(NamedTuple):
    """For one linear layer. Only the tensors' values change between steps, so a CUDA graph serves any adapters."""

    memory: Tensor  # virtual, [slots, elements]; see `LinearShape.elements` for a layer's part
    # [slots, 3]: where this layer's part of each adapter begins, its rank, which may be 0, and `next_a_elements`. That
    # is the size of the next layer's A, which follows this layer's B, so that the kernels can prefetch it.
    places: Tensor
    module_of_column: Tensor  # [outputs]
    tiles: Tensor  # what `tiles_of` made for the step, and then stale rows
    modules: int
    max_rank: int
    module_alignment: int = 1  # `module_of_column` changes only at multiples of this


def tiles_of(slots: Ints) -> Ints:
    """Groups a step's tokens by their adapters' slots, where -1 is none: [1 + tiles, 1 + TILE_TOKENS].

    The first row begins with the numbers of tiles and of tokens. Each other has a slot, and then its tokens' indices,
    padded with -1. Every token is in one tile.
    """
    tokens, counts = np.argsort(slots, kind="stable"), np.bincount(slots + 1)
    tile_counts = -(-counts // TILE_TOKENS)
    padding = tile_counts * TILE_TOKENS - counts
    cells = np.arange(len(slots)) + (padding.cumsum() - padding).repeat(counts)
    table = np.full((1 + tile_counts.sum(), 1 + TILE_TOKENS), -1, np.int32)
    table[0, :2] = len(table) - 1, len(slots)
    table[1:, 0] = np.arange(-1, len(counts) - 1).repeat(tile_counts)
    table[1 + cells // TILE_TOKENS, 1 + cells % TILE_TOKENS] = tokens
    return table


def max_tiles(tokens: int, slots: int) -> int:
    return min(tokens // TILE_TOKENS + slots + 1, tokens)


def add_lora(out: Tensor, x: Tensor, lora: LoraOperands) -> None:
    """For each token that has an adapter, add x @ A.T @ B.T to `out`, with the A of each output column's module."""
    tiles, inputs, outputs = lora.tiles[1 : 1 + int(lora.tiles[0, 0])], x.shape[1], out.shape[1]
    for slot in tiles[:, 0].unique().tolist():
        start, rank, _ = lora.places[slot].tolist()
        if slot < 0 or not rank:
            continue
        tokens = tiles[tiles[:, 0] == slot, 1:]
        tokens, middle = tokens[tokens >= 0], start + lora.modules * rank * inputs
        a, b = lora.memory[slot, start:middle].view(-1, inputs), lora.memory[slot, middle:][: rank * outputs]
        is_own = lora.module_of_column == lora.module_of_column.new_tensor(range(lora.modules))[:, None, None]
        out[tokens] += x[tokens] @ a.T @ (b.view(rank, outputs) * is_own).flatten(0, 1)


def gated_with_lora(gate_up: Tensor, x: Tensor, lora: LoraOperands, activation: Activation) -> Tensor:
    """`add_lora`, and then the activation of the first half times the second. It may overwrite `gate_up`."""
    add_lora(gate_up, x, lora)
    return reference.silu_mul(gate_up) if activation == "silu" else reference.gelu_mul(gate_up)
