"""The experts on Hopper: sort the pairs by expert, run csrc/expert_matmul.cu twice, and add up each token's pairs."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.hopper.expert_matmul import expert_matmul
from vattn.workers.kernels.triton_ops.moe.tiles import Sorted
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_launch_dependents, pdl_options, pdl_wait

SUM_BLOCK = tl.constexpr(1024)  # columns for each program of `_sum_sorted_kernel`


# If Triton knew the alignment, it would load the ids in another layout than it stores in, and convert between the two.
@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["topk_ids", "places"])
def _sort_pairs_kernel(
    topk_ids: tl.tensor,
    ranges: tl.tensor,  # an output, [experts, 2]: the first place of the expert's pairs, and their number
    tokens: tl.tensor,  # an output, [pairs]: the token of the pair at each place
    places: tl.tensor,  # an output, [pairs]: each pair's place
    pairs: tl.int32,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program finds one expert's pairs. Each lane counts those that it reads, and later writes them."""
    pdl_launch_and_wait(USE_PDL)
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier, own = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        ids = tl.load(topk_ids + start + lane, start + lane < pairs, expert + 1)
        earlier, own = earlier + (ids < expert).to(tl.int32), own + (ids == expert).to(tl.int32)
    before = tl.sum(earlier)
    tl.store(ranges + 2 * expert, before)
    tl.store(ranges + 2 * expert + 1, tl.sum(own))
    place = before + tl.cumsum(own, 0) - own
    for start in range(0, pairs, BLOCK):
        matches = tl.load(topk_ids + start + lane, start + lane < pairs, -1) == expert
        tl.store(tokens + place, (start + lane) // CHOICES, matches)
        tl.store(places + start + lane, place, matches)
        place += matches.to(tl.int32)


def sort_pairs(topk_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the kernel's `ranges`, `tokens` and `places`."""
    pairs, ranges = topk_ids.numel(), topk_ids.new_empty(experts, 2)
    tokens, places = topk_ids.new_empty(pairs), topk_ids.new_empty(pairs)
    block, warps = (512, 4) if pairs <= 2048 else (4096, 16)
    _sort_pairs_kernel[(experts,)](
        topk_ids, ranges, tokens, places, pairs, topk_ids.shape[1], block, num_warps=warps, **pdl_options(ranges.device)
    )
    return ranges, tokens, places


@triton.jit
def _sum_sorted_kernel(
    x: tl.tensor,  # [pairs, WIDTH], by place
    places: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,  # [tokens, WIDTH]
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """It starts only after the first matmul has waited for the sorting, so it may read the places without waiting."""
    pdl_launch_dependents(USE_PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    rows, shares = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for rank in tl.static_range(CHOICES):
        rows += (tl.load(places + token * CHOICES + rank, cache_modifier=".cg").to(tl.int64),)
        shares += (tl.load(topk_weights + token * CHOICES + rank, cache_modifier=".cg"),)
    pdl_wait(USE_PDL)
    mask = columns < WIDTH
    total = tl.load(out + token * WIDTH + columns, mask & ADD_TO_OUT, 0.0).to(tl.float32)
    for rank in tl.static_range(CHOICES):
        total += tl.load(x + rows[rank] * WIDTH + columns, mask).to(tl.float32) * shares[rank]
    tl.store(out + token * WIDTH + columns, total, mask)


def sum_sorted(x: Tensor, places: Tensor, topk_weights: Tensor, residual: Tensor | None) -> Tensor:
    """Each token's weighted sum of its pairs' rows of x, added in place to `residual` if that is given.

    Launch it straight after the second matmul.
    """
    (tokens, choices), width = topk_weights.shape, x.shape[1]
    out = x.new_empty(tokens, width) if residual is None else residual
    _sum_sorted_kernel[(tokens, triton.cdiv(width, SUM_BLOCK.value))](
        x, places, topk_weights, out, choices, width, residual is not None, **pdl_options(x.device)
    )
    return out


def sorted_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    residual: Tensor | None,
    activation: str,
    tiles: Sorted,
) -> Tensor:
    x = x.contiguous()
    ranges, tokens, places = sort_pairs(topk_ids, len(down))
    inner = expert_matmul(x, gate_up, ranges, tokens, tiles.gate_up, activation)
    return sum_sorted(expert_matmul(inner, down, ranges, tokens, tiles.down), places, topk_weights, residual)
