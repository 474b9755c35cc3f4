"""A mixture of experts in Triton: route the tokens, list each expert's, and run all the experts in two matmuls.

A pair is a token and one of its experts. The grids depend only on the number of tokens, and the host never learns
what was topk_ids, so a CUDA graph can hold all of it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS, Fp8Weight
from vattn.workers.kernels.triton_ops.fp8_quantize import quantize
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

SCANNED = tl.constexpr(1024)  # pairs at a time
TOGETHER = tl.constexpr(8)  # blocks of pairs that go through the weights side by side, and so find them in L2


@triton.jit
def _route(
    logits: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    token, expert = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # A graph's padding rows may hold anything, and they too must choose experts that exist and differ.
    scores = tl.where(expert < EXPERTS, tl.where(tl.abs(scores) < 1e30, scores, 0.0), float("-inf"))
    odds, place = tl.exp(scores - tl.max(scores)), tl.full([EXPERT_BLOCK], -1, tl.int32)
    for nth in range(CHOSEN):
        best = expert == tl.argmax(scores, 0)
        place, scores = tl.where(best, nth, place), tl.where(best, float("-inf"), scores)
    total = tl.sum(tl.where(place >= 0, odds, 0.0) if RENORMALISED else odds)
    tl.store(topk_ids + token * CHOSEN + place, expert, place >= 0)
    tl.store(topk_weights + token * CHOSEN + place, odds / total, place >= 0)


def select_experts(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    topk_ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    topk_weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    shape = (experts, triton.next_power_of_2(experts), top_k, renormalize)
    _route[(tokens,)](logits, topk_ids, topk_weights, *shape, num_warps=1, **pdl_options(logits.device))
    return topk_ids, topk_weights


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    topk_ids: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.int32,
    CHOSEN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    expert, count = tl.program_id(0), tl.full([], 0, tl.int32)
    for first in range(0, tokens * CHOSEN, SCANNED):
        pair = first + tl.arange(0, SCANNED)
        mine = tl.load(topk_ids + pair, pair < tokens * CHOSEN, -1) == expert
        tl.store(lists + expert * tokens + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _add(
    total: tl.tensor, rows: tl.tensor, part: tl.tensor, scales: tl.tensor, at: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    if GROUP:
        total += tl.dot(rows, upcast(part, rows.dtype)) * tl.load(scales + at)
    else:
        total = tl.dot(rows, upcast(part, rows.dtype), total, input_precision="ieee")
    return total


@triton.jit
def _scaled(
    total: tl.tensor, row_scales: tl.tensor, row: tl.tensor, scales: tl.tensor, at: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    if row_scales is not None:
        total *= tl.load(row_scales + row)[:, None]
    if scales is not None and not GROUP:
        total *= tl.load(scales + at)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    row_scales: tl.tensor,  # None unless x is FP8
    weights: tl.tensor,
    scales: tl.tensor,  # None unless the weights are
    out: tl.tensor,
    topk_weights: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,  # of the result
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,  # the first matmul, from a row for each token; the second is from a row for each pair
    GROUP: tl.constexpr,  # of inputs with one scale; 0 for all
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each expert's list is cut into blocks of PAIRS. A program computes some outputs for one block."""
    pdl_launch_and_wait(USE_PDL)
    block, each = tl.program_id(1) * TOGETHER + tl.program_id(0) % TOGETHER, tl.arange(0, EXPERT_BLOCK)
    blocks = (tl.load(counts + each, each < EXPERTS, 0) + PAIRS - 1) // PAIRS
    before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        nth = (block - tl.sum(tl.where(before, blocks, 0))) * PAIRS + tl.arange(0, PAIRS)
        real = nth < tl.load(counts + expert)
        pair = tl.load(lists + expert * tokens + nth, real, 0).to(tl.int64)
        output, column = tl.program_id(0) // TOGETHER * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, STEP)
        source = pair // CHOSEN if GATED else pair
        inputs = x + source[:, None] * INPUTS + column[None, :]
        channels: tl.constexpr = 2 * WIDTH if GATED else WIDTH
        row = expert.to(tl.int64) * channels + output % WIDTH
        scale = expert * ((INPUTS + GROUP - 1) // GROUP if GROUP else 1) * channels + (output % WIDTH)[None, :]
        matrix = weights + row[None, :] * INPUTS + column[:, None]
        total, up = tl.zeros([PAIRS, OUTPUTS], tl.float32), tl.zeros([PAIRS, OUTPUTS], tl.float32)
        for first in range(0, INPUTS, STEP):
            inside = column < (INPUTS - first if INPUTS % STEP else STEP)
            rows = tl.load(inputs + first, real[:, None] & inside[None, :], 0.0)
            at = scale + (first // GROUP * channels if GROUP else 0)
            total = _add(total, rows, tl.load(matrix + first, inside[:, None], 0.0), scales, at, GROUP)
            if GATED:
                ups = tl.load(matrix + WIDTH * INPUTS + first, inside[:, None], 0.0)
                up = _add(up, rows, ups, scales, at + WIDTH, GROUP)
        total = _scaled(total, row_scales, source, scales, scale, GROUP)
        if GATED:
            up = _scaled(up, row_scales, source, scales, scale + WIDTH, GROUP)
        total *= tl.sigmoid(total) * up if GATED else tl.load(topk_weights + pair)[:, None]
        tl.store(out + pair[:, None] * WIDTH + output[None, :], total, real[:, None] & (output < WIDTH)[None, :])


def _tiles(pairs_each: float, element_size: int) -> tuple[int, int, int, dict[str, int]]:
    """A program's pairs, rows of weights, and columns at a time. Each choice needs under 100 KB of shared memory."""
    if pairs_each <= 16 or element_size > 2:  # reading the weights is all that takes time
        return 16, 64, 256 // element_size, {"num_warps": 4, "num_stages": 4}
    if pairs_each <= 128:
        return 64, 128, 64, {"num_warps": 4, "num_stages": 3}
    return 128, 128, 64, {"num_warps": 8, "num_stages": 3}


def fused_moe(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor | Fp8Weight, down: Tensor | Fp8Weight
) -> Tensor:
    (tokens, count), chain = topk_ids.shape, pdl_options(x.device)
    experts = len(down.values if isinstance(down, Fp8Weight) else down)
    lists, counts, pairs = topk_ids.new_empty(experts, tokens), topk_ids.new_empty(experts), tokens * count
    _list_pairs[(experts,)](topk_ids, lists, counts, tokens, count, **chain)
    size, rows, step, options = _tiles(pairs / experts, x.element_size())
    most_blocks = min(pairs, pairs // size + experts)
    common = (topk_weights, lists, counts, tokens, experts, triton.next_power_of_2(experts), count)
    for held, halves in ((gate_up, 2), (down, 1)):
        weights, scales, group = (
            (held.values, held.scales, held.group_size) if isinstance(held, Fp8Weight) else (held, None, 0)
        )
        width, outputs = weights.shape[1] // halves, rows // halves
        out, row_scales = x.new_empty(pairs, width), None
        if scales is not None and pairs > MAX_UNQUANTIZED_ROWS * experts:
            narrowed = quantize(x)
            x, row_scales, step = narrowed.values, narrowed.scales, 128
        grid = (TOGETHER.value * triton.cdiv(width, outputs), triton.cdiv(most_blocks, TOGETHER.value))
        shape = (width, x.shape[1], halves == 2, group, size, outputs, min(step, group or step))
        _matmul[grid](x, row_scales, weights, scales, out, *common, *shape, **options, **chain)
        x = out
    return x.view(tokens, count, -1).sum(1)
