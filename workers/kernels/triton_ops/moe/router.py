"""The router's matmul, with results in float32. It has so few outputs that only a split of K spreads it over a GPU."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.pdl import pdl_launch_dependents, pdl_options, pdl_wait


class RouterTile(NamedTuple):
    block_m: int  # tokens
    block_n: int  # experts
    k_bytes: int  # of each row, in one step
    splits: int | None  # None gives each step a program of its own
    num_warps: int


TILES = {  # by the most tokens
    128: RouterTile(32, 32, 512, None, 4),
    1024: RouterTile(64, 64, 128, 4, 4),
    math.inf: RouterTile(128, 128, 128, 2, 8),
}


@triton.jit(do_not_specialize=["tokens"])
def _router_logits_kernel(
    x: tl.tensor,  # [tokens, K]
    weight: tl.tensor,  # [N, K]
    bias: tl.tensor,  # [N], or None
    out: tl.tensor,  # [splits, tokens, N]
    tokens: tl.int32,
    N: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,  # in each split
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    n, split = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    m = (tl.program_id(2).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    k = split * STEPS * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    x, weight = x + m * K + k, weight + n[:, None] * K + k
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if bias is not None:
        acc += tl.load(bias + n, (n < N) & (split == 0), 0.0).to(tl.float32)[None, :]
    if STEPS == 1:  # No kernel writes the weights, so they can be loading while the kernel before this one ends.
        weights = tl.load(weight, (n < N)[:, None] & (k < K), 0.0)
        pdl_wait(USE_PDL)
        acc = tl.dot(tl.load(x, (m < tokens) & (k < K), 0.0), tl.trans(weights), acc, input_precision="ieee")
    else:
        pdl_wait(USE_PDL)
        for start in range(0, STEPS * BLOCK_K, BLOCK_K):
            inputs = tl.load(x + start, (m < tokens) & (start + k < K), 0.0)
            weights = tl.load(weight + start, (n < N)[:, None] & (start + k < K), 0.0)
            acc = tl.dot(inputs, tl.trans(weights), acc, input_precision="ieee")
    tl.store(out + (split * tokens + m) * N + n[None, :], acc, (m < tokens) & (n < N)[None, :])


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (tokens, inputs), experts = x.shape, len(weight)
    tile = next(each for limit, each in TILES.items() if tokens <= limit)
    block_n = min(tile.block_n, max(triton.next_power_of_2(experts), 16), 64 if experts % 128 else 128)
    block_k = tile.k_bytes // x.element_size()
    steps = triton.cdiv(inputs, block_k * tile.splits) if tile.splits else 1
    out = x.new_empty(triton.cdiv(inputs, steps * block_k), tokens, experts, dtype=torch.float32)
    _router_logits_kernel[(triton.cdiv(experts, block_n), len(out), triton.cdiv(tokens, tile.block_m))](
        x.contiguous(),
        weight,
        bias,
        out,
        tokens,
        N=experts,
        K=inputs,
        STEPS=steps,
        BLOCK_M=tile.block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=tile.num_warps,
        **pdl_options(x.device),
    )
    return out


def split_options(logits: Tensor) -> dict[str, int]:
    """The launch keywords of a kernel that reads these logits with `load_logits`."""
    return {"SPLITS": len(logits) if logits.dim() == 3 else 1, "ROW_STRIDE": logits.stride(-2)}


@triton.jit
def load_logits(
    logits: tl.tensor, expert: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr, ROW_STRIDE: tl.constexpr
) -> tl.tensor:
    """Adds up a token's partial sums, in a kernel that has a program for each token."""
    logits += tl.program_id(0).to(tl.int64) * ROW_STRIDE + expert
    total = tl.load(logits, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(logits + split * tl.num_programs(0).to(tl.int64) * ROW_STRIDE, mask, 0.0)
    return total
