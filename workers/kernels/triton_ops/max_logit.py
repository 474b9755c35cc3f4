"""The max and the argmax of each row of logits. Torch's own reduction takes about 50 µs for one row of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _max_logit_kernel(
    logits: tl.tensor,
    max_logits: tl.tensor,
    tokens: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    best, best_start = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCAB_SIZE, BLOCK, loop_unroll_factor=4):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * ROW_STRIDE + token, token < VOCAB_SIZE, float("-inf")).to(tl.float32)
        x = tl.where(x == x, x, float("inf"))  # the maximum would ignore a NaN, and the caller must see it
        best, best_start = tl.maximum(best, x), tl.where(x > best, start, best_start)
    row_max = tl.max(best)
    tl.store(max_logits + row, row_max)
    tl.store(tokens + row, tl.min(tl.where(best == row_max, best_start + tl.arange(0, BLOCK), VOCAB_SIZE - 1)))


def max_logit(logits: Tensor) -> tuple[Tensor, Tensor]:
    max_logits, tokens = (logits.new_empty(len(logits), dtype=dtype) for dtype in (torch.float32, torch.int64))
    _max_logit_kernel[(len(logits),)](
        logits, max_logits, tokens, ROW_STRIDE=logits.stride(0), VOCAB_SIZE=logits.shape[1], BLOCK=8192, num_warps=32
    )
    return max_logits, tokens
