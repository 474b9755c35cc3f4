"""The LoRA kernels against their definition."""

import math

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import DEVICE, HALF, INTERPRETED, assert_near, ints, randn
from vattn.workers.lora import kernels, operands

pytestmark = [] if INTERPRETED else pytest.mark.gpu


def random_lora(slots, inputs, widths, ranks, dtype, scale=0.1):
    """The modules after the first are in reverse order. `slots` has each token's adapter."""
    tiles = torch.full((199, 1 + operands.TILE_TOKENS), 10**6, dtype=torch.int32)  # stale rows must not be followed
    own = operands.tiles_of(slots)
    tiles[: len(own)] = torch.from_numpy(own)
    assert len(own) - 1 <= operands.max_tiles(len(slots), len(ranks))
    next_a_elements = 1000
    elements = 64 * (len(ranks) + (max(ranks) * (len(widths) * inputs + sum(widths)) + next_a_elements) // 64)
    return operands.LoraOperands(
        memory=scale * randn(len(ranks), elements, dtype=dtype),
        places=ints([64 * slot, rank, next_a_elements] for slot, rank in enumerate(ranks)),
        module_of_column=ints(np.repeat([0, *range(len(widths) - 1, 0, -1)], widths).tolist()),
        tiles=tiles.to(DEVICE),
        modules=len(widths),
        max_rank=max(ranks) + 4,
        module_alignment=math.gcd(*widths),
    )


def in_float32(lora):
    return lora._replace(memory=lora.memory.float())


def mixed_slots(tokens):
    return np.concatenate([[0], np.random.default_rng(tokens).choice([-1, 0, 1, 2], tokens - 1)])


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (37, HALF), (520, torch.float32)])
def test_each_token_gets_its_own_adapter(tokens, dtype):
    inputs, widths = 150, [128, 20, 30]
    slots = np.random.default_rng(tokens).choice([-1, 0, 1, 2], tokens, p=[0.7, 0.1, 0.05, 0.15])
    slots[0] = 0
    lora = random_lora(slots, inputs, widths, [20, 0, 3], dtype)
    x, before = randn(tokens, inputs + 6, dtype=dtype)[:, :inputs], randn(tokens, sum(widths), dtype=dtype)
    out, expected = before.clone(), before.to(torch.float32, copy=True)
    kernels.add_lora(out, x, lora)
    operands.add_lora(expected, x.float(), in_float32(lora))
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 0.04)
    assert (out != before).any(1).tolist() == np.isin(slots, [0, 2]).tolist()


@pytest.mark.parametrize("out_dtype", [HALF, torch.float32])  # the partial sums of 4-bit weights may be in float32
def test_programs_loop_over_more_tiles_and_inputs_than_the_grid_has(out_dtype, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_SPLITS", 3)
    monkeypatch.setattr(kernels, "MAX_SHRINK_PROGRAMS", 18)
    monkeypatch.setattr(kernels, "PLAIN", kernels.PLAIN._replace(max_programs=8))
    lora = random_lora(mixed_slots(50), 1680, [256, 128, 128], [20, 0, 3], HALF)
    x, out = randn(50, 1680, dtype=HALF), randn(50, 512, dtype=out_dtype)
    expected = out.to(torch.float32, copy=True)
    kernels.add_lora(out, x, lora)
    operands.add_lora(expected, x.float(), in_float32(lora))
    assert_near(out.to(HALF), expected)


@pytest.mark.parametrize(
    ("tokens", "padding", "widths", "activation", "dtype"),
    [
        (37, 20, [272, 272], "silu", HALF),
        (5, 0, [402], "gelu", torch.float32),
        (5, 3, [100, 70, 30], "silu", HALF),
        (0, 17, [272, 272], "silu", HALF),  # as in the warm-up
    ],
)
def test_every_row_gets_the_activation_with_or_without_an_adapter(tokens, padding, widths, activation, dtype):
    slots, rows = mixed_slots(tokens) if tokens else np.zeros(0, int), tokens + padding
    lora = random_lora(slots, 528, widths, [20, 0, 3], dtype)
    x, gate_up = randn(rows, 528, dtype=dtype), randn(rows, sum(widths) + 16, dtype=dtype)[:, :-16]
    expected = operands.gated_with_lora(gate_up.to(torch.float32, copy=True), x.float(), in_float32(lora), activation)
    assert_near(kernels.gated_with_lora(gate_up, x, lora, activation), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [24, 600])
def test_an_mlp_of_real_size_gives_the_same_bits_in_every_replay_of_a_graph(tokens):
    """Each kernel reads what the one before it wrote, so a load that came before its wait would show."""
    slots, ranks, hidden, inner = np.arange(tokens) % 8, [16] * 8, 4096, 14336
    first = random_lora(slots, hidden, [inner, inner], ranks, HALF, scale=0.05)
    second = random_lora(slots, inner, [hidden], ranks, HALF, scale=0.05)
    x, residual, out = (randn(tokens, hidden, dtype=HALF) for _ in range(3))
    gate_up, graph = randn(tokens, 2 * inner, dtype=HALF), torch.cuda.CUDAGraph()

    def mlp():
        activated = kernels.gated_with_lora(gate_up, x, first, "silu")
        kernels.add_lora(out, activated, second)
        return activated

    mlp()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        in_graph = mlp()
    for _ in range(5):
        x.normal_()
        out.copy_(residual)
        activated, expected = mlp(), residual.float()
        assert_near(activated, operands.gated_with_lora(gate_up.float(), x.float(), in_float32(first), "silu"))
        operands.add_lora(expected, activated.float(), in_float32(second))
        assert_near(out, expected)
        eager = out.clone()
        out.copy_(residual)
        graph.replay()
        assert torch.equal(in_graph, activated)
        assert torch.equal(out, eager)
