"""What the LoRA kernels read, and their definition in plain torch."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from vattn.workers.transfer import Ints

TILE_TOKENS = 16


class LoraOperands(NamedTuple):
    """For one linear layer. Only the tensors' values change between steps, so a CUDA graph serves any adapters."""

    memory: Tensor  # virtual, [slots, elements]; see `LinearShape.elements` for a layer's part
    places: Tensor  # [slots, 2]: where this layer's part of each adapter begins, and its rank, which may be 0
    module_of_column: Tensor  # [outputs]
    tiles: Tensor  # what `tiles_of` made for the step, and then stale rows
    modules: int
    max_rank: int


def tiles_of(slots: Ints) -> Ints:
    """Groups a step's tokens by their adapters' slots, where -1 is none: [1 + tiles, 1 + TILE_TOKENS].

    The first row begins with the number of tiles. Each other has a slot, and then its tokens' indices, padded with -1.
    """
    tiles = [np.zeros((1, 1 + TILE_TOKENS), np.int32)]
    for slot in np.unique(slots[slots >= 0]):
        tokens = np.flatnonzero(slots == slot)
        rows = np.pad(tokens, (0, -len(tokens) % TILE_TOKENS), constant_values=-1).reshape(-1, TILE_TOKENS)
        tiles.append(np.insert(rows, 0, slot, axis=1))
    table = np.concatenate(tiles)
    table[0, 0] = len(table) - 1
    return table


def max_tiles(tokens: int, slots: int) -> int:
    return min(tokens // TILE_TOKENS + slots, tokens)


def add_lora(out: Tensor, x: Tensor, lora: LoraOperands) -> None:
    """For each token that has an adapter, add x @ A.T @ B.T to `out`, with the A of each output column's module."""
    tiles, inputs, outputs = lora.tiles[1 : 1 + int(lora.tiles[0, 0])], x.shape[1], out.shape[1]
    for slot in tiles[:, 0].unique().tolist():
        start, rank = lora.places[slot].tolist()
        if not rank:
            continue
        tokens = tiles[tiles[:, 0] == slot, 1:]
        tokens, middle = tokens[tokens >= 0], start + lora.modules * rank * inputs
        a, b = lora.memory[slot, start:middle].view(-1, inputs), lora.memory[slot, middle:][: rank * outputs]
        is_own = lora.module_of_column == lora.module_of_column.new_tensor(range(lora.modules))[:, None, None]
        out[tokens] += x[tokens] @ a.T @ (b.view(rank, outputs) * is_own).flatten(0, 1)
