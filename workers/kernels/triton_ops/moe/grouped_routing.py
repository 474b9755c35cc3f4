"""Chooses each token's experts as DeepSeek V3 does: by their sigmoids plus a bias, among the best groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.moe.router import load_logits, split_options
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from vattn.workers.spec.model_shape import MoeShape


@triton.jit
def _ranks(scores: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each score's place among the COUNT greatest, or -1. Of equal scores, the first comes first."""
    index, rank = tl.arange(0, scores.shape[0]), tl.full(scores.shape, -1, tl.int32)
    for k in tl.static_range(COUNT):
        is_best = index == tl.min(tl.where(scores == tl.max(scores), index, scores.shape[0]))
        rank, scores = tl.where(is_best, k, rank), tl.where(is_best, float("-inf"), scores)
    return rank


@triton.jit
def _select_grouped_experts_kernel(
    logits: tl.tensor,  # [SPLITS, tokens, GROUPS * GROUP_SIZE]
    bias: tl.tensor,
    topk_ids: tl.tensor,  # [tokens, TOP_K + SHARED]
    topk_weights: tl.tensor,  # [tokens, TOP_K + SHARED]
    SPLITS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SHARED: tl.constexpr,  # 1 if there is a shared expert, and otherwise 0
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    token, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)
    expert = place // BLOCK_SIZE * GROUP_SIZE + place % BLOCK_SIZE
    exists = (place // BLOCK_SIZE < GROUPS) & (place % BLOCK_SIZE < GROUP_SIZE)
    biases = tl.load(bias + expert, exists, 0.0)
    pdl_wait(USE_PDL)
    weights = tl.sigmoid(load_logits(logits, expert, exists, SPLITS, ROW_STRIDE))
    scores = weights + biases
    # The padding rows of a CUDA graph may hold anything, and they too must choose distinct experts that exist.
    scores = tl.where(exists, tl.where(tl.abs(scores) < 1e30, scores, 0.0), float("-inf"))
    if TOP_GROUPS < GROUPS:
        by_group, member = tl.reshape(scores, [BLOCK_GROUPS, BLOCK_SIZE]), tl.arange(0, BLOCK_SIZE)[None, :]
        best = tl.max(by_group, 1)
        is_best = member == tl.min(tl.where(by_group == best[:, None], member, BLOCK_SIZE), 1)[:, None]
        is_kept = _ranks(best + tl.max(tl.where(is_best, float("-inf"), by_group), 1), TOP_GROUPS) >= 0
        scores = tl.reshape(tl.where(is_kept[:, None], by_group, float("-inf")), [BLOCK_GROUPS * BLOCK_SIZE])
    rank, first_pair = _ranks(scores, TOP_K), token * (TOP_K + SHARED)
    if RENORMALIZE:
        weights /= tl.sum(tl.where(rank >= 0, weights, 0.0)) + 1e-20
    tl.store(topk_ids + first_pair + rank, expert, rank >= 0)
    tl.store(topk_weights + first_pair + rank, weights * SCALE, rank >= 0)
    if SHARED:
        tl.store(topk_ids + first_pair + TOP_K, GROUPS * GROUP_SIZE)
        tl.store(topk_weights + first_pair + TOP_K, 1.0)


def select_grouped_experts(logits: Tensor, bias: Tensor, moe: MoeShape, shared: bool) -> tuple[Tensor, Tensor]:
    topk_ids = logits.new_empty(logits.shape[-2], moe.top_k + shared, dtype=torch.int32)
    topk_weights = logits.new_empty(topk_ids.shape, dtype=torch.float32)
    _select_grouped_experts_kernel[(len(topk_ids),)](
        logits,
        bias,
        topk_ids,
        topk_weights,
        **split_options(logits),
        GROUPS=moe.groups,
        GROUP_SIZE=moe.experts // moe.groups,
        BLOCK_GROUPS=triton.next_power_of_2(moe.groups),
        BLOCK_SIZE=triton.next_power_of_2(moe.experts // moe.groups),
        TOP_GROUPS=moe.top_groups,
        TOP_K=moe.top_k,
        RENORMALIZE=moe.renormalize,
        SCALE=float(moe.scale),
        SHARED=int(shared),
        num_warps=1,
        **pdl_options(logits.device),
    )
    return topk_ids, topk_weights
