"""The table that tells the LoRA kernels which tokens use which adapter."""

import numpy as np
import pytest

from vattn.workers.lora.operands import max_tiles, tiles_of


@pytest.mark.parametrize("tokens", [1, 16, 17, 24, 200])
def test_every_token_is_in_one_tile_of_its_slot(tokens):
    slots = np.random.default_rng(tokens).choice([-1, 0, 3], tokens)
    header, *tiles = tiles_of(slots).tolist()
    assert header[:2] == [len(tiles), tokens]
    assert len(tiles) <= max_tiles(tokens, 2)
    pairs = [(token, slot) for slot, *own in tiles for token in own if token >= 0]
    assert sorted(pairs) == list(enumerate(slots.tolist()))
