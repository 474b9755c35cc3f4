"""The experts for a few tokens, which hardly share any: two launches of matrix-vector products, with no grouping.

The first launch gives each pair its activated inner row. The second gives each token its output. To it, the token's
experts are one matrix with their inputs side by side, so the weighted sum is part of the product.

A program takes a few channels, and requests all their weights before it uses any. Thousands of such programs keep the
memory busy on every SM. Those of the second launch request their weights while the first is still running.
"""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.expert_mlp import ExpertMlp
from vattn.workers.kernels.fp8 import Fp8Weight
from vattn.workers.kernels.triton_ops.activation import activated, gate_or_up_channel
from vattn.workers.kernels.triton_ops.held_experts import held_options, is_held
from vattn.workers.kernels.triton_ops.moe.operands import unpacked
from vattn.workers.kernels.triton_ops.moe.tiles import Matvec, MatvecTile
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_dependents, pdl_options, pdl_wait

VECTOR = tl.constexpr(8)  # adjacent inputs that a thread loads at once
INPUTS_FOR_TILE = 8192  # a channel with more inputs than this gets more warps than its tile says
MAX_INPUTS = 4 * INPUTS_FOR_TILE
MAX_THREAD_BYTES = 400  # of weights; a tile that would give a thread more has fewer channels, or registers would spill


@triton.jit
def _place(step: tl.constexpr, K: tl.constexpr, SUMMED: tl.constexpr, THREADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where each thread's vector lies in SUMMED rows of K inputs: its row, its first input, and whether it exists."""
    vector = (step * THREADS + tl.arange(0, THREADS))[:, None]
    return vector // (K // VECTOR), vector % (K // VECTOR) * VECTOR, vector < SUMMED * K // VECTOR


@triton.jit
def _expert_matvec_kernel(
    x: tl.tensor,  # [tokens, K] if GATED, and otherwise [pairs, K]
    weight: tl.tensor,  # [experts, 2 * N, K] if GATED, and otherwise [experts, N, K]
    scales: tl.tensor,  # None unless the weight is in FP8
    bias: tl.tensor,  # [experts, channels], or None
    out: tl.tensor,  # [pairs, N] if GATED, and otherwise [tokens, N]
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    CHOICES: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # inputs that share a scale
    BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
    FIRST_EXPERT: tl.constexpr,
    HELD_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (rows of `out`, tiles), so tokens that do share an expert read a tile of it at the same time."""
    summed: tl.constexpr = 1 if GATED else CHOICES
    channels: tl.constexpr = 2 * N if GATED else N
    outputs: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    steps: tl.constexpr = (summed * K // VECTOR + THREADS - 1) // THREADS
    row, first_n, within = tl.program_id(0), tl.program_id(1) * outputs, tl.arange(0, VECTOR)[None, :]

    # The second launch starts only after the first has waited for the routing, so it may read that without waiting.
    if GATED:
        pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    if GATED and HELD_EXPERTS and not is_held(tl.load(topk_ids + row), FIRST_EXPERT, HELD_EXPERTS):
        return
    # Each step of each channel is a tensor of its own. Triton would shuffle a 3-D tile through shared memory.
    weights, factors = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    held_vectors = ()  # type: tuple[tl.tensor, ...]
    for step in tl.static_range(steps):
        choice, k, exists = _place(step, K, summed, THREADS)
        pair = row if GATED else row * CHOICES + tl.minimum(choice, CHOICES - 1)
        expert = tl.load(topk_ids + pair, cache_modifier=".cg").to(tl.int64)
        if HELD_EXPERTS:  # The vectors of another rank's expert are masked like those that do not exist.
            exists &= is_held(expert, FIRST_EXPERT, HELD_EXPERTS)
            expert -= FIRST_EXPERT
            held_vectors += (exists,)
        share = 1.0 if GATED else tl.load(topk_weights + pair, cache_modifier=".cg")
        for i in tl.static_range(BLOCK_N):
            channel = gate_or_up_channel((first_n + i // 2) % N, i % 2, N, ACTIVATION) if GATED else (first_n + i) % N
            weights += (tl.load(weight + (expert * channels + channel) * K + k + within, exists, 0.0),)
            group = expert * tl.cdiv(K, GROUP_SIZE) + k // GROUP_SIZE
            if scales is None:
                factors += (share,)
            elif HELD_EXPERTS:
                factors += (share * tl.load(scales + group * channels + channel, exists, 0.0),)
            else:
                factors += (share * tl.load(scales + group * channels + channel),)
    if not GATED:
        pdl_wait(USE_PDL)

    acc = tl.zeros([THREADS, BLOCK_N], tl.float32)
    for step in tl.static_range(steps):
        choice, k, exists = _place(step, K, summed, THREADS)
        x_row = row // CHOICES if GATED else row * CHOICES + choice
        inputs = tl.load(x + x_row * K + k + within, held_vectors[step] if HELD_EXPERTS else exists, 0.0).to(tl.float32)
        for i in tl.static_range(BLOCK_N):
            product = tl.sum(weights[step * BLOCK_N + i].to(tl.float32) * inputs, 1, keep_dims=True)
            acc = tl.where(tl.arange(0, BLOCK_N)[None, :] == i, acc + product * factors[step * BLOCK_N + i], acc)
    result = tl.sum(acc, 0)
    if bias is not None:
        j = tl.arange(0, BLOCK_N)
        own = gate_or_up_channel((first_n + j // 2) % N, j % 2, N, ACTIVATION) if GATED else (first_n + j) % N
        for nth in tl.static_range(summed):
            chosen = tl.load(topk_ids + row * summed + nth)
            if HELD_EXPERTS:
                held = is_held(chosen, FIRST_EXPERT, HELD_EXPERTS)
                biases = tl.load(bias + (chosen - FIRST_EXPERT) * channels + own, held, 0.0).to(tl.float32)
            else:
                biases = tl.load(bias + chosen * channels + own).to(tl.float32)
            result += biases if GATED else biases * tl.load(topk_weights + row * summed + nth)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [outputs, 2]))
        result = activated(gate, up, ACTIVATION, LIMIT)
    n = first_n + tl.arange(0, outputs)
    if ADD_TO_OUT:
        result += tl.load(out + row * N + n, n < N).to(tl.float32)
    tl.store(out + row * N + n, result, n < N)


def supports(width: int, inner: int, choices: int) -> bool:
    """The rows must be whole vectors, and a channel's weights must fit a program's registers."""
    return width % VECTOR.value == inner % VECTOR.value == 0 and max(width, choices * inner) <= MAX_INPUTS


def matvec_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor | Fp8Weight,
    down: Tensor | Fp8Weight,
    residual: Tensor | None,
    mlp: ExpertMlp,
    tiles: Matvec,
) -> Tensor:
    choices = topk_ids.shape[1]

    def launch(x: Tensor, weight: Tensor | Fp8Weight, out: Tensor, tile: MatvecTile, gated: bool) -> Tensor:
        (values, scales, group_size), inputs = unpacked(weight), x.shape[1]
        summed, block_n = inputs * (1 if gated else choices), tile.block_n
        warps = tile.num_warps * triton.next_power_of_2(triton.cdiv(summed, INPUTS_FOR_TILE))
        while block_n > 2 and block_n * summed * values.element_size() > MAX_THREAD_BYTES * 32 * warps:
            block_n //= 2
        _expert_matvec_kernel[(len(out), triton.cdiv(values.shape[1], block_n))](
            x,
            values,
            scales,
            mlp.gate_up_bias if gated else mlp.down_bias,
            out,
            topk_ids,
            topk_weights,
            CHOICES=choices,
            N=out.shape[1],
            K=inputs,
            GATED=gated,
            ACTIVATION=mlp.activation,
            LIMIT=mlp.limit,
            ADD_TO_OUT=out is residual,
            GROUP_SIZE=group_size or inputs,
            BLOCK_N=block_n,
            THREADS=32 * warps,
            num_warps=warps,
            **held_options(mlp.held),
            **pdl_options(x.device),
        )
        return out

    inner = launch(x, gate_up, x.new_empty(topk_ids.numel(), unpacked(down).values.shape[2]), tiles.gate_up, True)
    return launch(inner, down, x.new_empty(x.shape) if residual is None else residual, tiles.down, False)
