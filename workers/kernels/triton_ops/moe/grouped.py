"""The experts for many tokens: group the pairs by expert, run two grouped matmuls, and add up each token's pairs.

Each expert's pairs are cut into *blocks* of up to BLOCK_M, and a program multiplies one block by a tile of channels.
"""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.expert_mlp import ExpertMlp, HeldExperts
from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS, Fp8Weight
from vattn.workers.kernels.triton_ops.activation import activated_in_eights, channels_in_eights
from vattn.workers.kernels.triton_ops.fp8_quantize import quantize, quantize_pairs
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast
from vattn.workers.kernels.triton_ops.held_experts import held_options, is_held
from vattn.workers.kernels.triton_ops.moe.operands import unpacked
from vattn.workers.kernels.triton_ops.moe.tiles import Grouped, GroupedTile
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

SCAN_BLOCK = tl.constexpr(2048)  # pairs that `_group_pairs_kernel` reads at a time
SUM_BLOCK = tl.constexpr(1024)  # columns for each program of `_sum_pairs_kernel`
GROUP_M = tl.constexpr(8)  # blocks whose programs read the same weights together, and so find them in L2
# The most channels in a tile, and the most shared memory for its stages. Every supported GPU can give the second pair.
HOPPER_LIMITS, OTHER_LIMITS = (256, 216 << 10), (128, 96 << 10)


# If Triton knew the alignment, it would load the ids in another layout than it stores in, and convert between the two.
@triton.jit(do_not_specialize=["pairs", "block_m"], do_not_specialize_on_alignment=["topk_ids"])
def _group_pairs_kernel(
    topk_ids: tl.tensor,
    blocks: tl.tensor,  # an output, [blocks, 2]: the expert, and how many of its pairs lie from this block on
    block_pairs: tl.tensor,  # an output, [blocks, block_m]; what lies past an expert's last pair is not written
    pairs: tl.int32,
    block_m: tl.int32,
    FIRST_EXPERT: tl.constexpr,
    HELD_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program finds one expert's pairs. Its first block is the latest that the earlier experts' pairs could need.

    That leaves an empty block after some experts, but no program has to know how the others' pairs are divided.
    """
    pdl_launch_and_wait(USE_PDL)
    expert, lane = tl.program_id(0), tl.arange(0, SCAN_BLOCK)
    # Each lane counts the pairs that it reads and later writes them, so the loops exchange nothing between threads.
    earlier, own = tl.zeros([SCAN_BLOCK], tl.int32), tl.zeros([SCAN_BLOCK], tl.int32)
    for start in range(0, pairs, SCAN_BLOCK):
        ids = tl.load(topk_ids + start + lane, start + lane < pairs, FIRST_EXPERT + expert + 1)
        if HELD_EXPERTS:  # The pairs of other ranks' experts count as later ones, which take no place.
            ids = tl.where(ids < FIRST_EXPERT, HELD_EXPERTS, ids - FIRST_EXPERT)
        earlier, own = earlier + (ids < expert).to(tl.int32), own + (ids == expert).to(tl.int32)
    before, count = tl.sum(earlier), tl.sum(own)
    first_block, end_block = before // block_m + expert, (before + count) // block_m + expert + 1
    if HELD_EXPERTS:  # The last program marks the blocks that those pairs leave over as empty.
        end_block = tl.where(expert == HELD_EXPERTS - 1, pairs // block_m + HELD_EXPERTS, end_block)
    place = first_block * block_m + tl.cumsum(own, 0) - own
    for start in range(0, pairs, SCAN_BLOCK):
        matches = tl.load(topk_ids + start + lane, start + lane < pairs, -1) == FIRST_EXPERT + expert
        tl.store(block_pairs + place, start + lane, matches)
        place += matches.to(tl.int32)
    for start in range(first_block, end_block, SCAN_BLOCK):
        block = start + lane
        tl.store(blocks + 2 * block, expert, block < end_block)
        tl.store(blocks + 2 * block + 1, count - (block - first_block) * block_m, block < end_block)


def group_pairs(topk_ids: Tensor, experts: int, block_m: int, held: HeldExperts | None = None) -> tuple[Tensor, Tensor]:
    """Returns the kernel's `blocks` and `block_pairs`. They number the `experts` as the weights do."""
    pairs, pdl = topk_ids.numel(), pdl_options(topk_ids.device)
    blocks, block_pairs = (topk_ids.new_empty(pairs // block_m + experts, columns) for columns in (2, block_m))
    _group_pairs_kernel[(experts,)](
        topk_ids, blocks, block_pairs, pairs, block_m, num_warps=8, **held_options(held), **pdl
    )
    return blocks, block_pairs


@triton.jit(do_not_specialize=["num_blocks"])
def _grouped_matmul_kernel(
    x: tl.tensor,  # [tokens, K] if GATED, and otherwise [pairs, K]
    x_scales: tl.tensor,  # None unless x is in FP8
    weight: tl.tensor,  # [experts, 2 * N, K] if GATED, and otherwise [experts, N, K]
    scales: tl.tensor,  # None unless the weight is in FP8
    bias: tl.tensor,  # [experts, channels], or None
    out: tl.tensor,  # [pairs, N]
    topk_weights: tl.tensor,
    blocks: tl.tensor,
    block_pairs: tl.tensor,
    num_blocks: tl.int32,
    CHOICES: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,  # the first matmul ends in the activation; the second multiplies by topk_weights
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # as in `Fp8Weight`
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    block, m = tl.program_id(1) * GROUP_M + tl.program_id(0) % GROUP_M, tl.arange(0, BLOCK_M)
    exists = block < num_blocks
    expert, rows = tl.load(blocks + 2 * block, exists, 0).to(tl.int64), tl.load(blocks + 2 * block + 1, exists, 0)
    if rows > 0:
        pair = tl.load(block_pairs + block * BLOCK_M + m, m < rows, 0).to(tl.int64)
        channels: tl.constexpr = 2 * N if GATED else N
        outputs: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
        first_n, i, k = tl.program_id(0) // GROUP_M * outputs, tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
        channel = channels_in_eights(first_n, i, N, ACTIVATION) if GATED else (first_n + i) % N
        x_row = pair // CHOICES if GATED else pair
        x_pointers = x + x_row[:, None] * K + k[None, :]
        weight_pointers = weight + (expert * channels + channel)[:, None] * K + k[None, :]
        acc = tl.zeros([BLOCK_N, BLOCK_M] if WEIGHTS_FIRST else [BLOCK_M, BLOCK_N], tl.float32)
        # With num_stages on the loop, Triton loads the scales ahead too.
        for k_start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            k_mask = (k < (K - k_start if K % BLOCK_K else BLOCK_K))[None, :]
            x_tile = tl.load(x_pointers + k_start, (m < rows)[:, None] & k_mask, 0.0)
            weight_tile = upcast(tl.load(weight_pointers + k_start, k_mask, 0.0), x_tile.dtype)
            a, b = (weight_tile, tl.trans(x_tile)) if WEIGHTS_FIRST else (x_tile, tl.trans(weight_tile))
            if GROUP_SIZE:
                scale = tl.load(scales + (expert * tl.cdiv(K, GROUP_SIZE) + k_start // GROUP_SIZE) * channels + channel)
                acc += tl.dot(a, b) * (scale[:, None] if WEIGHTS_FIRST else scale[None, :])
            else:
                acc = tl.dot(a, b, acc, input_precision="ieee")
        result = tl.trans(acc) if WEIGHTS_FIRST else acc
        if x_scales is not None:
            result *= tl.load(x_scales + x_row)[:, None]
        if scales is not None and not GROUP_SIZE:
            result *= tl.load(scales + expert * channels + channel)[None, :]
        if bias is not None:
            result += tl.load(bias + expert * channels + channel).to(tl.float32)[None, :]
        if GATED:
            result = activated_in_eights(result, ACTIVATION, LIMIT)
        else:
            result *= tl.load(topk_weights + pair)[:, None]
        n = first_n + tl.arange(0, outputs)
        tl.store(out + pair[:, None] * N + n[None, :], result, (m < rows)[:, None] & (n < N)[None, :])


@triton.jit
def _sum_pairs_kernel(
    x: tl.tensor,  # [pairs, WIDTH]
    out: tl.tensor,  # [tokens, WIDTH]
    topk_ids: tl.tensor,  # [pairs] if HELD_EXPERTS, and otherwise None
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    FIRST_EXPERT: tl.constexpr,
    HELD_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    total, mask = tl.zeros([SUM_BLOCK], tl.float32), columns < WIDTH
    for rank in tl.static_range(CHOICES):
        pair = token * CHOICES + rank
        if HELD_EXPERTS:
            held = is_held(tl.load(topk_ids + pair), FIRST_EXPERT, HELD_EXPERTS)
            total += tl.load(x + pair * WIDTH + columns, mask & held, 0.0).to(tl.float32)
        else:
            total += tl.load(x + pair * WIDTH + columns, mask).to(tl.float32)
    if ADD_TO_OUT:
        total += tl.load(out + token * WIDTH + columns, mask).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, mask)


def sum_pairs(
    x: Tensor, out: Tensor, add: bool, topk_ids: Tensor | None = None, held: HeldExperts | None = None
) -> Tensor:
    """Each row of `out` gets the sum of as many consecutive rows of x. With `add`, that is added to it.

    With `held`, the rows of x are the pairs of `topk_ids`, and those of other ranks' experts are left out.
    """
    (tokens, width), pdl = out.shape, pdl_options(x.device)
    grid = (tokens, triton.cdiv(width, SUM_BLOCK.value))
    _sum_pairs_kernel[grid](
        x,
        out,
        topk_ids if held else None,
        CHOICES=len(x) // tokens,
        WIDTH=width,
        ADD_TO_OUT=add,
        **held_options(held),
        **pdl,
    )
    return out


def grouped_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor | Fp8Weight,
    down: Tensor | Fp8Weight,
    residual: Tensor | None,
    mlp: ExpertMlp,
    tiles: Grouped,
) -> Tensor:
    (tokens, choices), block_m, pdl = topk_ids.shape, tiles.block_m, pdl_options(x.device)
    experts, pairs = len(unpacked(down).values), tokens * choices
    blocks, block_pairs = group_pairs(topk_ids, experts, block_m, mlp.held)
    max_block_n, shared_bytes = HOPPER_LIMITS if is_hopper(x.device) else OTHER_LIMITS

    def matmul(x: Tensor, weight: Tensor | Fp8Weight, tile: GroupedTile, gated: bool) -> Tensor:
        values, scales, group_size = unpacked(weight)
        out, x_scales = x.new_empty(pairs, values.shape[1] // (1 + gated)), None
        if scales is not None and pairs > MAX_UNQUANTIZED_ROWS * mlp.total_experts(experts):
            quantized = quantize(x) if gated else quantize_pairs(x, topk_ids, mlp.held)
            x, x_scales = quantized.values, quantized.scales
        block_n, block_k = min(tile.block_n, max_block_n), min(tile.block_k, group_size or tile.block_k)
        stage_bytes = block_k * (block_m * x.element_size() + block_n * values.element_size())
        grid = (GROUP_M.value * triton.cdiv(values.shape[1], block_n), triton.cdiv(len(blocks), GROUP_M.value))
        _grouped_matmul_kernel[grid](
            x,
            x_scales,
            values,
            scales,
            mlp.gate_up_bias if gated else mlp.down_bias,
            out,
            topk_weights,
            blocks,
            block_pairs,
            len(blocks),
            CHOICES=choices,
            N=out.shape[1],
            K=x.shape[1],
            GATED=gated,
            ACTIVATION=mlp.activation,
            LIMIT=mlp.limit,
            GROUP_SIZE=group_size,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            STAGES=min(tile.num_stages, shared_bytes // stage_bytes),
            WEIGHTS_FIRST=tile.weights_first,
            num_warps=tile.num_warps,
            **pdl,
        )
        return out

    pair_outputs = matmul(matmul(x, gate_up, tiles.gate_up, gated=True), down, tiles.down, gated=False)
    out = x.new_empty(x.shape) if residual is None else residual
    return sum_pairs(pair_outputs, out, residual is not None, topk_ids, mlp.held)
