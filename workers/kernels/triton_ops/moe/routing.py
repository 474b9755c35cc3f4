"""Chooses each token's experts from the router's logits: the softmax, the top k and their weights in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.moe.router import load_logits, split_options
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_dependents, pdl_options, pdl_wait

TAKEN = tl.constexpr(-(2**31) + 1)  # the key of an expert that cannot be chosen; it is less than any score's


@triton.jit
def _select_experts_kernel(
    logits: tl.tensor,  # [SPLITS, tokens, EXPERTS + SHARED]
    scales: tl.tensor,  # [EXPERTS], or None
    topk_ids: tl.tensor,  # [tokens, TOP_K + SHARED]
    topk_weights: tl.tensor,  # [tokens, TOP_K + SHARED]
    SPLITS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SHARED: tl.constexpr,  # 1 if there is a shared expert, and otherwise 0
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    first_pair, expert = tl.program_id(0) * (TOP_K + SHARED), tl.arange(0, BLOCK_EXPERTS)
    factors = 1.0 if scales is None else tl.load(scales + expert, expert < EXPERTS)
    pdl_wait(USE_PDL)
    scores = load_logits(logits, expert, expert < EXPERTS, SPLITS, ROW_STRIDE)
    if SHARED:
        tl.store(topk_weights + first_pair + TOP_K, tl.sigmoid(load_logits(logits, EXPERTS, True, SPLITS, ROW_STRIDE)))
        tl.store(topk_ids + first_pair + TOP_K, EXPERTS)
    # The padding rows of a CUDA graph may hold anything, and they too must choose distinct experts that exist.
    scores = tl.where(expert < EXPERTS, tl.where(tl.abs(scores) < 1e30, scores, 0.0), float("-inf"))
    exps, rank = tl.exp(scores - tl.max(scores)), tl.full([BLOCK_EXPERTS], -1, tl.int32)
    # A warp finds the greatest of its integers in one instruction, so the scores become integers of the same order.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    for k in tl.static_range(TOP_K):
        is_best = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK_EXPERTS))
        rank, keys = tl.where(is_best, k, rank), tl.where(is_best, TAKEN, keys)
    total = tl.sum(tl.where(rank >= 0, exps, 0.0) if RENORMALIZE else exps)
    tl.store(topk_ids + first_pair + rank, expert, rank >= 0)
    tl.store(topk_weights + first_pair + rank, exps * factors / total, rank >= 0)


def select_experts(
    logits: Tensor, top_k: int, renormalize: bool, shared: bool = False, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape[-2], logits.shape[-1] - shared
    topk_ids = logits.new_empty(tokens, top_k + shared, dtype=torch.int32)
    topk_weights = logits.new_empty(tokens, top_k + shared, dtype=torch.float32)
    _select_experts_kernel[(tokens,)](
        logits,
        scales,
        topk_ids,
        topk_weights,
        **split_options(logits),
        EXPERTS=experts,
        BLOCK_EXPERTS=triton.next_power_of_2(experts),
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        SHARED=int(shared),
        num_warps=1,
        **pdl_options(logits.device),
    )
    return topk_ids, topk_weights
