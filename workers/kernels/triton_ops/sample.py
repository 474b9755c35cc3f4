"""`reference.sample` without a sort: top-p by rejection.

The Gumbel-max trick picks the token with the highest score plus noise. If the winner among a superset of the nucleus is
itself in the nucleus, it is also the winner among the nucleus alone. So the kernel finds the winner and tests it. If
the winner is outside the nucleus, the next round takes only the tokens that are likelier. Most rows need one round.

One program would take 60 µs for a row's noise. So in the first round, each *chunk* of the vocabulary has a program.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 2048  # tokens. It does not depend on the batch, since it decides how the scores are rounded.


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
def _chunk_winners_kernel(
    logits: tl.tensor,
    min_logits: tl.tensor,
    temperatures: tl.tensor,
    noise_keys: tl.tensor,  # [rows, 2]
    # The output, [rows, chunks, 3]: the greatest logit, the winner's score less that logit's, and the winner's place in
    # the chunk. A greedy row's winner is the first token with the greatest logit.
    chunks: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    token, temperature = tl.program_id(1) * CHUNK + place, tl.load(temperatures + row)
    x = tl.load(logits + row * ROW_STRIDE + token, token < VOCAB_SIZE, float("-inf")).to(tl.float32)
    x = tl.where(x == x, x, float("inf"))  # the maximum would ignore a NaN
    chunk_max = tl.max(x)
    score = tl.where(x == chunk_max, 0.0, float("-inf"))
    if (temperature > 0) & (tl.abs(chunk_max) < float("inf")):
        first_key, second_key = tl.load(noise_keys + 2 * row), tl.load(noise_keys + 2 * row + 1)
        noise = _gumbel_noise(token, first_key.to(tl.uint32), second_key.to(tl.uint32))
        score = tl.where(x >= tl.load(min_logits + row), (x - chunk_max) / temperature + noise, float("-inf"))
    best, result = tl.max(score), chunks + (row * tl.num_programs(1) + tl.program_id(1)) * 3
    tl.store(result, chunk_max)
    tl.store(result + 1, best)
    tl.store(result + 2, tl.min(tl.where(score == best, place, CHUNK)).to(tl.float32))


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    chunks: tl.tensor,
    min_logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    noise_keys: tl.tensor,  # [rows, 2]
    tokens: tl.tensor,  # the output; the argmax, if the row is greedy or not finite
    ROW_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    logits += row * ROW_STRIDE
    temperature, min_logit, top_p = tl.load(temperatures + row), tl.load(min_logits + row), tl.load(top_ps + row)
    first_key, second_key = tl.load(noise_keys + 2 * row).to(tl.uint32), tl.load(noise_keys + 2 * row + 1).to(tl.uint32)
    results, exists = chunks + (row * tl.cdiv(VOCAB_SIZE, CHUNK) + chunk) * 3, chunk * CHUNK < VOCAB_SIZE
    maxima, scores = tl.load(results, exists, float("-inf")), tl.load(results + 1, exists, float("-inf"))
    winners, row_max = chunk * CHUNK + tl.load(results + 2, exists, 0.0).to(tl.int32), tl.max(maxima)
    is_random = (temperature > 0) & (tl.abs(row_max) < float("inf"))
    if is_random:
        scores += (maxima - row_max) / temperature
    else:
        scores = maxima
    winner = tl.min(tl.where(scores == tl.max(scores), winners, VOCAB_SIZE - 1))
    pivot = tl.load(logits + winner).to(tl.float32)
    searching = is_random & (top_p < 1) & (pivot < row_max)
    while searching:
        total_mass, likelier_mass = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB_SIZE, BLOCK):
            token = start + tl.arange(0, BLOCK)
            x = tl.load(logits + token, token < VOCAB_SIZE, float("-inf")).to(tl.float32)
            mass = tl.where(x >= min_logit, tl.exp((x - row_max) / temperature), 0.0)
            total_mass += mass
            likelier_mass += tl.where(x > pivot, mass, 0.0)
        searching = tl.sum(likelier_mass) >= top_p * tl.sum(total_mass)
        if searching:
            best, best_token = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
            for start in range(0, VOCAB_SIZE, BLOCK):
                token = start + tl.arange(0, BLOCK)
                x = tl.load(logits + token, token < VOCAB_SIZE, float("-inf")).to(tl.float32)
                score = (x - row_max) / temperature + _gumbel_noise(token, first_key, second_key)
                wins = (x >= min_logit) & (x > pivot) & (score > best)
                best, best_token = tl.where(wins, score, best), tl.where(wins, token, best_token)
            winner = tl.min(tl.where(best == tl.max(best), best_token, VOCAB_SIZE - 1))
            pivot = tl.load(logits + winner).to(tl.float32)
            searching = pivot < row_max
    tl.store(tokens + row, winner)


def sample(logits: Tensor, min_logit: Tensor, temperature: Tensor, top_p: Tensor, noise_keys: Tensor) -> Tensor:
    rows, num_chunks = len(logits), triton.cdiv(logits.shape[1], CHUNK)
    chunks, tokens = temperature.new_empty(rows, num_chunks, 3), logits.new_empty(rows, dtype=torch.int64)
    sizes = logits.stride(0), logits.shape[1], CHUNK
    _chunk_winners_kernel[(rows, num_chunks)](logits, min_logit, temperature, noise_keys, chunks, *sizes, num_warps=8)
    arguments = logits, chunks, min_logit, temperature, top_p, noise_keys, tokens
    _sample_kernel[(rows,)](*arguments, *sizes, triton.next_power_of_2(num_chunks), BLOCK=4096, num_warps=16)
    return tokens
