"""A mixture of experts in Triton: choose each token's experts, group the tokens by expert, and run two grouped matmuls.

A *pair* is a token and one of its experts; its number is token * top_k + rank. The grids depend only on the number of
tokens, and the host never learns which experts were chosen, so a CUDA graph can hold all of it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS, Fp8Weight
from vattn.workers.kernels.triton_ops.fp8_quantize import quantize
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast
from vattn.workers.kernels.triton_ops.matmul_config import MatmulConfig
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options

SCAN_BLOCK = tl.constexpr(1024)  # pairs that `_group_pairs_kernel` scans at a time
GROUP_M = tl.constexpr(8)  # blocks of pairs whose programs read the same weights together, and so find them in L2


@triton.jit
def _select_experts_kernel(
    logits: tl.tensor,  # [tokens, EXPERTS + SHARED]
    topk_ids: tl.tensor,  # [tokens, TOP_K + SHARED]
    topk_weights: tl.tensor,  # [tokens, TOP_K + SHARED]
    row_stride: tl.int32,  # of the logits
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SHARED: tl.constexpr,  # 1 if there is a shared expert, and otherwise 0
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    token, expert = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    logits, first_pair = logits + token.to(tl.int64) * row_stride, token * (TOP_K + SHARED)
    scores = tl.load(logits + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # The padding rows of a CUDA graph may hold anything, and they too must choose distinct experts that exist.
    scores = tl.where(expert < EXPERTS, tl.where(tl.abs(scores) < 1e30, scores, 0.0), float("-inf"))
    exps, rank = tl.exp(scores - tl.max(scores)), tl.full([BLOCK_EXPERTS], -1, tl.int32)
    for k in range(TOP_K):
        best = expert == tl.argmax(scores, 0)
        rank, scores = tl.where(best, k, rank), tl.where(best, float("-inf"), scores)
    total = tl.sum(tl.where(rank >= 0, exps, 0.0) if RENORMALIZE else exps)
    tl.store(topk_ids + first_pair + rank, expert, rank >= 0)
    tl.store(topk_weights + first_pair + rank, exps / total, rank >= 0)
    if SHARED:
        tl.store(topk_ids + first_pair + TOP_K, EXPERTS)
        tl.store(topk_weights + first_pair + TOP_K, tl.sigmoid(tl.load(logits + EXPERTS).to(tl.float32)))


def select_experts(logits: Tensor, top_k: int, renormalize: bool, shared: bool = False) -> tuple[Tensor, Tensor]:
    tokens, experts = len(logits), logits.shape[1] - shared
    topk_ids = logits.new_empty(tokens, top_k + shared, dtype=torch.int32)
    topk_weights = logits.new_empty(tokens, top_k + shared, dtype=torch.float32)
    _select_experts_kernel[(tokens,)](
        logits,
        topk_ids,
        topk_weights,
        logits.stride(0),
        EXPERTS=experts,
        BLOCK_EXPERTS=triton.next_power_of_2(experts),
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        SHARED=int(shared),
        num_warps=1,
        **pdl_options(logits.device),
    )
    return topk_ids, topk_weights


@triton.jit(do_not_specialize=["tokens"])
def _group_pairs_kernel(
    topk_ids: tl.tensor,
    expert_pairs: tl.tensor,  # an output, [experts, tokens]: each row begins with the expert's pairs
    pair_counts: tl.tensor,  # an output, [experts]: how many those are
    tokens: tl.int32,
    TOP_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    expert, count = tl.program_id(0), tl.full([], 0, tl.int32)
    for start in range(0, tokens * TOP_K, SCAN_BLOCK):
        pair = start + tl.arange(0, SCAN_BLOCK)
        matches = tl.load(topk_ids + pair, pair < tokens * TOP_K, -1) == expert
        tl.store(expert_pairs + expert * tokens + count + tl.cumsum(matches.to(tl.int32), 0) - 1, pair, matches)
        count += tl.sum(matches.to(tl.int32))
    tl.store(pair_counts + expert, count)


@triton.jit
def _accumulate(
    acc: tl.tensor, a: tl.tensor, b: tl.tensor, scales: tl.tensor, scale_offsets: tl.tensor, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """acc + a @ b. Scales that belong to groups of inputs must be applied here, inside the loop over K."""
    if GROUP_SIZE:
        acc += tl.dot(a, upcast(b, a.dtype)) * tl.load(scales + scale_offsets)
    else:
        acc = tl.dot(a, upcast(b, a.dtype), acc, input_precision="ieee")
    return acc


@triton.jit
def _apply_scales(
    acc: tl.tensor,
    x_scales: tl.tensor,
    x_row: tl.tensor,
    scales: tl.tensor,
    scale_offsets: tl.tensor,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Applies the scales of x's rows and of the weight's output channels, where there are any."""
    if x_scales is not None:
        acc *= tl.load(x_scales + x_row)[:, None]
    if scales is not None and not GROUP_SIZE:
        acc *= tl.load(scales + scale_offsets)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _grouped_matmul_kernel(
    x: tl.tensor,  # [tokens, K] if GATED, and otherwise [pairs, K]
    x_scales: tl.tensor,  # None unless x is in FP8
    weight: tl.tensor,  # [EXPERTS, 2 * N, K] if GATED, and otherwise [EXPERTS, N, K]
    scales: tl.tensor,  # None unless the weight is in FP8
    out: tl.tensor,  # [pairs, N]
    topk_weights: tl.tensor,
    expert_pairs: tl.tensor,
    pair_counts: tl.tensor,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,  # the first matmul ends in `silu_mul`; the second multiplies by topk_weights
    GROUP_SIZE: tl.constexpr,  # as in `Fp8Weight`
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each expert's pairs are cut into blocks of BLOCK_M. A program computes BLOCK_N outputs for one such block."""
    pdl_launch_and_wait(USE_PDL)
    block, all_experts = tl.program_id(1) * GROUP_M + tl.program_id(0) % GROUP_M, tl.arange(0, BLOCK_EXPERTS)
    block_counts = (tl.load(pair_counts + all_experts, all_experts < EXPERTS, 0) + BLOCK_M - 1) // BLOCK_M
    is_earlier = tl.cumsum(block_counts, 0) <= block
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < EXPERTS:  # the grid has enough blocks for any routing, so some have no work
        m = (block - tl.sum(tl.where(is_earlier, block_counts, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
        m_mask = m < tl.load(pair_counts + expert)
        pair = tl.load(expert_pairs + expert * tokens + m, m_mask, 0).to(tl.int64)
        n, k = tl.program_id(0) // GROUP_M * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
        x_row = pair // TOP_K if GATED else pair
        a_pointers = x + x_row[:, None] * K + k[None, :]
        channels: tl.constexpr = 2 * N if GATED else N
        weight_row = expert.to(tl.int64) * channels + n % N
        scale_base = expert * ((K + GROUP_SIZE - 1) // GROUP_SIZE if GROUP_SIZE else 1) * channels + (n % N)[None, :]
        b_pointers = weight + weight_row[None, :] * K + k[:, None]
        acc, up_acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k_start in range(0, K, BLOCK_K):
            k_mask = k < (K - k_start if K % BLOCK_K else BLOCK_K)
            a = tl.load(a_pointers + k_start, m_mask[:, None] & k_mask[None, :], 0.0)
            scale_offsets = scale_base + (k_start // GROUP_SIZE * channels if GROUP_SIZE else 0)
            b = tl.load(b_pointers + k_start, k_mask[:, None], 0.0)
            acc = _accumulate(acc, a, b, scales, scale_offsets, GROUP_SIZE)
            if GATED:
                up_b = tl.load(b_pointers + N * K + k_start, k_mask[:, None], 0.0)
                up_acc = _accumulate(up_acc, a, up_b, scales, scale_offsets + N, GROUP_SIZE)
        acc = _apply_scales(acc, x_scales, x_row, scales, scale_base, GROUP_SIZE)
        if GATED:
            up_acc = _apply_scales(up_acc, x_scales, x_row, scales, scale_base + N, GROUP_SIZE)
        acc *= tl.sigmoid(acc) * up_acc if GATED else tl.load(topk_weights + pair)[:, None]
        tl.store(out + pair[:, None] * N + n[None, :], acc, m_mask[:, None] & (n < N)[None, :])


def _matmul_config(pairs_per_expert: float, element_size: int) -> MatmulConfig:
    if pairs_per_expert <= 16 or element_size > 2:  # with so few pairs, all the time goes to reading the weights
        return MatmulConfig(16, 64, 256 // element_size, num_warps=4, num_stages=4)
    if pairs_per_expert <= 128:
        return MatmulConfig(64, 128, 64, num_warps=4, num_stages=3)
    return MatmulConfig(128, 128, 64, num_warps=8, num_stages=3)


def fused_moe(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor | Fp8Weight, down: Tensor | Fp8Weight
) -> Tensor:
    (tokens, top_k), pdl = topk_ids.shape, pdl_options(x.device)
    experts, pairs = len(down.values if isinstance(down, Fp8Weight) else down), tokens * top_k
    expert_pairs, pair_counts = topk_ids.new_empty(experts, tokens), topk_ids.new_empty(experts)
    _group_pairs_kernel[(experts,)](topk_ids, expert_pairs, pair_counts, tokens, TOP_K=top_k, **pdl)
    config = _matmul_config(pairs / experts, x.element_size())
    max_blocks = min(pairs, pairs // config.block_m + experts)

    def grouped_matmul(x: Tensor, weight: Tensor | Fp8Weight, gated: bool) -> Tensor:
        scales, group_size = None, 0
        if isinstance(weight, Fp8Weight):
            scales, group_size, weight = weight.scales, weight.group_size, weight.values
        width, block_n, block_k = weight.shape[1] // (1 + gated), config.block_n // (1 + gated), config.block_k
        out, x_scales = x.new_empty(pairs, width), None
        if scales is not None and pairs > MAX_UNQUANTIZED_ROWS * experts:
            quantized = quantize(x)
            x, x_scales, block_k = quantized.values, quantized.scales, 128
        grid = (GROUP_M.value * triton.cdiv(width, block_n), triton.cdiv(max_blocks, GROUP_M.value))
        _grouped_matmul_kernel[grid](
            x,
            x_scales,
            weight,
            scales,
            out,
            topk_weights,
            expert_pairs,
            pair_counts,
            tokens,
            EXPERTS=experts,
            BLOCK_EXPERTS=triton.next_power_of_2(experts),
            TOP_K=top_k,
            N=width,
            K=x.shape[1],
            GATED=gated,
            GROUP_SIZE=group_size,
            BLOCK_M=config.block_m,
            BLOCK_N=block_n,
            BLOCK_K=min(block_k, group_size or block_k),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **pdl,
        )
        return out

    x = grouped_matmul(x, gate_up, gated=True)
    x = grouped_matmul(x, down, gated=False)
    return x.view(tokens, top_k, -1).sum(1)
