"""`reference.draw` without a sort.

The winner of a noisy race among any superset of the nucleus, if it is in the nucleus, also wins among the nucleus
alone. So race, test the winner, and if it fails race again among the tokens likelier than it. Most rows need one
round.
"""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.max_logit import max_logit


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel(token: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = _scramble(_scramble(token.to(tl.uint32) + first_key) ^ second_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # Winners come from the smallest u, where 1 - u would round.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit
def _draw(
    logits: tl.tensor,
    tops: tl.tensor,
    floors: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    noise_keys: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    temperature, top = tl.load(temperatures + row), tl.load(tops + row).to(tl.float32)
    min_logit, top_p = tl.load(floors + row), tl.load(top_ps + row)
    first_key, second_key = tl.load(noise_keys + 2 * row).to(tl.uint32), tl.load(noise_keys + 2 * row + 1).to(tl.uint32)
    rejected = tl.full([], float("-inf"), tl.float32)
    racing = (temperature > 0) & (tl.abs(top) < float("inf"))
    while racing:
        best, best_token = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCABULARY, BLOCK):
            token = start + tl.arange(0, BLOCK)
            x = tl.load(logits + token, token < VOCABULARY, float("-inf")).to(tl.float32)
            score = (x - top) / temperature + _gumbel(token, first_key, second_key)
            wins = (x >= min_logit) & (x > rejected) & (score > best)
            best, best_token = tl.where(wins, score, best), tl.where(wins, token, best_token)
        winner = tl.min(tl.where(best == tl.max(best), best_token, VOCABULARY - 1))
        tl.store(tokens + row, winner)
        rejected = tl.load(logits + winner).to(tl.float32)
        racing = (top_p < 1) & (rejected < top)
        if racing:
            total, likelier = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
            for start in range(0, VOCABULARY, BLOCK):
                token = start + tl.arange(0, BLOCK)
                x = tl.load(logits + token, token < VOCABULARY, float("-inf")).to(tl.float32)
                mass = tl.where(x >= min_logit, tl.exp((x - top) / temperature), 0.0)
                total += mass
                likelier += tl.where(x > rejected, mass, 0.0)
            racing = tl.sum(likelier) >= top_p * tl.sum(total)


def sample(logits: Tensor, min_logit: Tensor, temperature: Tensor, top_p: Tensor, noise_keys: Tensor) -> Tensor:
    tops, tokens = max_logit(logits)
    shape = (logits.stride(0), logits.shape[1], 4096)
    _draw[(len(logits),)](logits, tops, min_logit, temperature, top_p, noise_keys, tokens, *shape, num_warps=16)
    return tokens
