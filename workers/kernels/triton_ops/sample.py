"""`reference.sample` without a sort: top-p by rejection.

The Gumbel-max trick picks the token with the highest score plus noise. If the winner among a superset of the nucleus is
itself in the nucleus, it is also the winner among the nucleus alone. So the kernel finds the winner and tests it. If
the winner is outside the nucleus, the next round takes only the tokens that are likelier. Most rows need one round.
"""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.max_logit import max_logit


@triton.jit
def _fmix32(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(token: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = _fmix32(_fmix32(token.to(tl.uint32) + first_key) ^ second_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # Winners have the smallest u, for which 1 - u would lose precision. So there, a series gives -log(1 - u).
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    max_logits: tl.tensor,
    min_logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    noise_keys: tl.tensor,  # [rows, 2]
    tokens: tl.tensor,  # holds each row's argmax, which stays if the row is greedy or not finite
    ROW_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * ROW_STRIDE
    temperature, row_max = tl.load(temperatures + row), tl.load(max_logits + row).to(tl.float32)
    min_logit, top_p = tl.load(min_logits + row), tl.load(top_ps + row)
    first_key, second_key = tl.load(noise_keys + 2 * row).to(tl.uint32), tl.load(noise_keys + 2 * row + 1).to(tl.uint32)
    pivot = tl.full([], float("-inf"), tl.float32)  # the logit of the last round's winner
    searching = (temperature > 0) & (tl.abs(row_max) < float("inf"))
    while searching:
        best, best_token = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCAB_SIZE, BLOCK):
            token = start + tl.arange(0, BLOCK)
            x = tl.load(logits + token, token < VOCAB_SIZE, float("-inf")).to(tl.float32)
            score = (x - row_max) / temperature + _gumbel_noise(token, first_key, second_key)
            wins = (x >= min_logit) & (x > pivot) & (score > best)
            best, best_token = tl.where(wins, score, best), tl.where(wins, token, best_token)
        winner = tl.min(tl.where(best == tl.max(best), best_token, VOCAB_SIZE - 1))
        tl.store(tokens + row, winner)
        pivot = tl.load(logits + winner).to(tl.float32)
        searching = (top_p < 1) & (pivot < row_max)
        if searching:
            total_mass, likelier_mass = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
            for start in range(0, VOCAB_SIZE, BLOCK):
                token = start + tl.arange(0, BLOCK)
                x = tl.load(logits + token, token < VOCAB_SIZE, float("-inf")).to(tl.float32)
                mass = tl.where(x >= min_logit, tl.exp((x - row_max) / temperature), 0.0)
                total_mass += mass
                likelier_mass += tl.where(x > pivot, mass, 0.0)
            searching = tl.sum(likelier_mass) >= top_p * tl.sum(total_mass)


def sample(logits: Tensor, min_logit: Tensor, temperature: Tensor, top_p: Tensor, noise_keys: Tensor) -> Tensor:
    max_logits, tokens = max_logit(logits)
    _sample_kernel[(len(logits),)](
        logits,
        max_logits,
        min_logit,
        temperature,
        top_p,
        noise_keys,
        tokens,
        ROW_STRIDE=logits.stride(0),
        VOCAB_SIZE=logits.shape[1],
        BLOCK=4096,
        num_warps=16,
    )
    return tokens
