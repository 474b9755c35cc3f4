"""`reference.top`. Torch's own reduction takes some 50 µs for one row of a large vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _top(
    logits: tl.tensor,
    tops: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    best, best_start = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * STRIDE + token, token < VOCABULARY, float("-inf")).to(tl.float32)
        x = tl.where(x == x, x, float("inf"))
        best, best_start = tl.maximum(best, x), tl.where(x > best, start, best_start)
    top = tl.max(best)
    tl.store(tops + row, top)
    tl.store(tokens + row, tl.min(tl.where(best == top, best_start + tl.arange(0, BLOCK), VOCABULARY - 1)))


def max_logit(logits: Tensor) -> tuple[Tensor, Tensor]:
    tops, tokens = (logits.new_empty(len(logits), dtype=dtype) for dtype in (torch.float32, torch.int64))
    _top[(len(logits),)](logits, tops, tokens, logits.stride(0), logits.shape[1], 8192, num_warps=32)
    return tops, tokens
