"""A mixture of experts in Triton: route the tokens, list each expert's, and run all the experts in two matmuls.

A pair is a token and one of its experts. The grids depend only on the number of tokens, and the host never learns
what was chosen, so a CUDA graph can hold all of it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.chain import chained, link

SCANNED = tl.constexpr(1024)  # pairs at a time
TOGETHER = tl.constexpr(8)  # blocks of pairs that go through the weights side by side, and so find them in L2


@triton.jit
def _route(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    token, expert = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # A graph's padding rows may hold anything, and they too must choose experts that exist and differ.
    scores = tl.where(expert < EXPERTS, tl.where(tl.abs(scores) < 1e30, scores, 0.0), float("-inf"))
    odds, place = tl.exp(scores - tl.max(scores)), tl.full([EXPERT_BLOCK], -1, tl.int32)
    for nth in range(CHOSEN):
        best = expert == tl.argmax(scores, 0)
        place, scores = tl.where(best, nth, place), tl.where(best, float("-inf"), scores)
    total = tl.sum(tl.where(place >= 0, odds, 0.0) if RENORMALISED else odds)
    tl.store(chosen + token * CHOSEN + place, expert, place >= 0)
    tl.store(shares + token * CHOSEN + place, odds / total, place >= 0)


def route(logits: Tensor, count: int, renormalised: bool) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    chosen = logits.new_empty(tokens, count, dtype=torch.int32)
    shares = logits.new_empty(tokens, count, dtype=torch.float32)
    shape = (experts, triton.next_power_of_2(experts), count, renormalised)
    _route[(tokens,)](logits, chosen, shares, *shape, num_warps=1, **chained(logits.device))
    return chosen, shares


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    chosen: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.int32,
    CHOSEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    expert, count = tl.program_id(0), tl.full([], 0, tl.int32)
    for first in range(0, tokens * CHOSEN, SCANNED):
        pair = first + tl.arange(0, SCANNED)
        mine = tl.load(chosen + pair, pair < tokens * CHOSEN, -1) == expert
        tl.store(lists + expert * tokens + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,  # of the result
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,  # the first matmul, from a row for each token; the second is from a row for each pair
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each expert's list is cut into blocks of PAIRS. A program computes some outputs for one block."""
    link(CHAINED)
    block, each = tl.program_id(1) * TOGETHER + tl.program_id(0) % TOGETHER, tl.arange(0, EXPERT_BLOCK)
    blocks = (tl.load(counts + each, each < EXPERTS, 0) + PAIRS - 1) // PAIRS
    before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        nth = (block - tl.sum(tl.where(before, blocks, 0))) * PAIRS + tl.arange(0, PAIRS)
        real = nth < tl.load(counts + expert)
        pair = tl.load(lists + expert * tokens + nth, real, 0).to(tl.int64)
        output, column = tl.program_id(0) // TOGETHER * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, STEP)
        inputs = x + (pair // CHOSEN if GATED else pair)[:, None] * INPUTS + column[None, :]
        row = expert.to(tl.int64) * (2 * WIDTH if GATED else WIDTH) + output % WIDTH
        matrix = weights + row[None, :] * INPUTS + column[:, None]
        total, up = tl.zeros([PAIRS, OUTPUTS], tl.float32), tl.zeros([PAIRS, OUTPUTS], tl.float32)
        for first in range(0, INPUTS, STEP):
            inside = column < (INPUTS - first if INPUTS % STEP else STEP)
            rows = tl.load(inputs + first, real[:, None] & inside[None, :], 0.0)
            total = tl.dot(rows, tl.load(matrix + first, inside[:, None], 0.0), total, input_precision="ieee")
            if GATED:
                ups = tl.load(matrix + WIDTH * INPUTS + first, inside[:, None], 0.0)
                up = tl.dot(rows, ups, up, input_precision="ieee")
        total *= tl.sigmoid(total) * up if GATED else tl.load(shares + pair)[:, None]
        tl.store(out + pair[:, None] * WIDTH + output[None, :], total, real[:, None] & (output < WIDTH)[None, :])


def _tiles(pairs_each: float, element_size: int) -> tuple[int, int, int, dict[str, int]]:
    """A program's pairs, rows of weights, and columns at a time. Each choice needs under 100 KB of shared memory."""
    if pairs_each <= 16 or element_size > 2:  # reading the weights is all that takes time
        return 16, 64, 256 // element_size, {"num_warps": 4, "num_stages": 4}
    if pairs_each <= 128:
        return 64, 128, 64, {"num_warps": 4, "num_stages": 3}
    return 128, 128, 64, {"num_warps": 8, "num_stages": 3}


def mix_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    (tokens, count), experts, chain = chosen.shape, len(down), chained(x.device)
    lists, counts, pairs = chosen.new_empty(experts, tokens), chosen.new_empty(experts), tokens * count
    _list_pairs[(experts,)](chosen, lists, counts, tokens, count, **chain)
    size, rows, step, options = _tiles(pairs / experts, x.element_size())
    most_blocks = min(pairs, pairs // size + experts)
    common = (shares, lists, counts, tokens, experts, triton.next_power_of_2(experts), count)
    for weights, halves in ((gate_up, 2), (down, 1)):
        width, outputs = weights.shape[1] // halves, rows // halves
        out = x.new_empty(pairs, width)
        grid = (TOGETHER.value * triton.cdiv(width, outputs), triton.cdiv(most_blocks, TOGETHER.value))
        _matmul[grid](x, weights, out, *common, width, x.shape[1], halves == 2, size, outputs, step, **options, **chain)
        x = out
    return x.view(tokens, count, -1).sum(1)
