"""The LoRA kernels against their definition."""

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import DEVICE, HALF, INTERPRETED, randn
from vattn.workers.lora import kernels, operands

pytestmark = [] if INTERPRETED else pytest.mark.gpu


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (37, HALF), (260, torch.float32)])
def test_each_token_gets_its_own_adapter(tokens, dtype):
    inputs, widths, ranks = 150, [128, 20, 30], [20, 0, 3]
    slots = np.random.default_rng(tokens).choice([-1, 0, 1, 2], tokens, p=[0.7, 0.1, 0.05, 0.15])
    slots[0] = 0
    tiles = torch.full((99, 1 + operands.TILE_TOKENS), 10**6, dtype=torch.int32)  # stale rows must not be followed
    own = operands.tiles_of(slots)
    tiles[: len(own)] = torch.from_numpy(own)
    assert len(own) - 1 <= operands.max_tiles(tokens, len(ranks))
    lora = operands.LoraOperands(
        memory=0.1 * randn(len(ranks), 20000, dtype=dtype),
        places=torch.tensor([[64 * slot, rank] for slot, rank in enumerate(ranks)], dtype=torch.int32, device=DEVICE),
        module_of_column=torch.tensor(np.repeat([0, 2, 1], widths), dtype=torch.int32, device=DEVICE),
        tiles=tiles.to(DEVICE),
        modules=3,
        max_rank=24,
    )
    x, before = randn(tokens, inputs + 6, dtype=dtype)[:, :inputs], randn(tokens, sum(widths), dtype=dtype)
    out, expected = before.clone(), before.to(torch.float32, copy=True)
    kernels.add_lora(out, x, lora)
    operands.add_lora(expected, x.float(), lora._replace(memory=lora.memory.float()))
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 0.04)
    assert (out != before).any(1).tolist() == np.isin(slots, [0, 2]).tolist()
