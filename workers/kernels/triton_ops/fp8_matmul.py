"""Triton matmuls on FP8 weights. The epilogue applies the scales, the bias, and `silu_mul` or the residual.

x is [rows, K] and the output is [rows, N]. The weight is [N, K], or [2 * N, K] if the matmul is gated. A *channel* is a
row of the weight. `_w8a16_kernel` takes a few rows of x in 16 bits, and `_w8a8_kernel` takes any number in FP8.
"""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS, Fp8Activations, Fp8Weight
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast
from vattn.workers.kernels.triton_ops.matmul_config import MatmulConfig
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_launch_dependents, pdl_options, pdl_wait

PREFETCH_K = tl.constexpr(2048)  # columns of the weight that are prefetched into L2
GROUP_M = tl.constexpr(16)  # blocks of rows whose programs read the same weights together, and so find them in L2


@triton.jit
def _channels(index: tl.tensor, N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The channels at these places in the order of the tiles. If GATED, gate and up channels alternate."""
    return tl.minimum(index // 2, N - 1) + index % 2 * N if GATED else tl.minimum(index, N - 1)


@triton.jit
def _store_tile(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N]
    out: tl.tensor,
    m: tl.tensor,
    rows: tl.tensor,
    tile_n: tl.tensor,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
) -> None:
    if GATED:
        gate, up = tl.split(tl.reshape(acc, [acc.shape[0], acc.shape[1] // 2, 2]))
        acc = gate * tl.sigmoid(gate) * up
    n = tile_n * acc.shape[1] + tl.arange(0, acc.shape[1])
    pointers = out + m[:, None].to(tl.int64) * N + n[None, :]
    mask = (m[:, None] < rows) & (n[None, :] < N)
    if ADD_TO_OUT:
        acc += tl.load(pointers, mask).to(tl.float32)
    tl.store(pointers, acc, mask)


@triton.jit(do_not_specialize=["rows"])
def _w8a16_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,  # at most BLOCK_M
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # as in `Fp8Weight`
    GATED: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Upcasting the weights is most of the work, so the warps split K between them, and none repeats another's."""
    pdl_launch_dependents(USE_PDL)
    n_start = tl.program_id(0) * BLOCK_N
    if USE_PDL and K >= PREFETCH_K and K % 16 == 0:
        # No kernel writes the weights, so their first columns can be loading while the kernel before this one ends.
        thread, thread_bytes = tl.arange(0, 32 * WARPS), PREFETCH_K * BLOCK_N // (32 * WARPS)
        start = weight + _channels(n_start + thread % BLOCK_N, N, GATED).to(tl.int64) * K
        addresses = (start + thread // BLOCK_N * thread_bytes).to(tl.int64)
        sizes = tl.full([32 * WARPS], 1, tl.int32) * thread_bytes
        prefetch: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(prefetch, "=r,l,r", [addresses, sizes], dtype=tl.int32, is_pure=False, pack=1)
    pdl_wait(USE_PDL)

    # A batched matmul, with one element for each warp: [WARPS, BLOCK_N, BLOCK_K] @ [WARPS, BLOCK_K, BLOCK_M].
    channel, m = _channels(n_start + tl.arange(0, BLOCK_N), N, GATED), tl.arange(0, BLOCK_M)
    warp_k, k = tl.arange(0, WARPS)[:, None, None] * BLOCK_K, tl.arange(0, BLOCK_K)
    weight_k, x_k = warp_k + k[None, None, :], warp_k + k[None, :, None]
    weight_pointers = weight + channel[None, :, None].to(tl.int64) * K + weight_k
    x_pointers = x + m[None, None, :] * K + x_k
    warp_acc = tl.zeros([WARPS, BLOCK_N, BLOCK_M], tl.float32)
    for k_start in range(0, K, WARPS * BLOCK_K):
        k_left = K - k_start if K % (WARPS * BLOCK_K) else WARPS * BLOCK_K
        x_tile = tl.load(x_pointers + k_start, (m[None, None, :] < rows) & (x_k < k_left), 0.0)
        weight_tile = upcast(tl.load(weight_pointers + k_start, weight_k < k_left, 0.0), x_tile.dtype)
        if GROUP_SIZE:
            scale_offsets = (k_start + warp_k) // GROUP_SIZE * (2 * N if GATED else N) + channel[None, :, None]
            warp_acc += tl.dot(weight_tile, x_tile) * tl.load(scales + scale_offsets, warp_k < k_left, 0.0)
        else:
            warp_acc = tl.dot(weight_tile, x_tile, warp_acc)

    acc = tl.trans(tl.sum(warp_acc, 0))
    if not GROUP_SIZE:
        acc *= tl.load(scales + channel)[None, :]
    if bias is not None:
        acc += tl.load(bias + channel).to(tl.float32)[None, :]
    _store_tile(acc, out, m, rows, tl.program_id(0), N, GATED, ADD_TO_OUT)


@triton.jit(do_not_specialize=["rows"])
def _w8a8_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # as in `Fp8Weight`
    GATED: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    channels: tl.constexpr = 2 * N if GATED else N
    group_programs: tl.constexpr = GROUP_M * ((channels + BLOCK_N - 1) // BLOCK_N)
    first_tile_m, in_group = tl.program_id(0) // group_programs * GROUP_M, tl.program_id(0) % group_programs
    group_height = tl.minimum(tl.cdiv(rows, BLOCK_M) - first_tile_m, GROUP_M)
    m, tile_n = (first_tile_m + in_group % group_height) * BLOCK_M + tl.arange(0, BLOCK_M), in_group // group_height
    channel, k = _channels(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N, GATED), tl.arange(0, BLOCK_K)
    clamped_m = tl.minimum(m, rows - 1)
    x_pointers = x + clamped_m[:, None].to(tl.int64) * K + k[None, :]
    weight_pointers = weight + channel[None, :].to(tl.int64) * K + k[:, None]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k_start in range(0, K, BLOCK_K):
        k_mask = k < (K - k_start if K % BLOCK_K else BLOCK_K)
        x_tile = tl.load(x_pointers + k_start, k_mask[None, :], 0.0)
        weight_tile = tl.load(weight_pointers + k_start, k_mask[:, None], 0.0)
        if GROUP_SIZE:
            acc += tl.dot(x_tile, weight_tile) * tl.load(scales + k_start // GROUP_SIZE * channels + channel)[None, :]
        else:
            acc = tl.dot(x_tile, weight_tile, acc)

    acc *= tl.load(x_scales + clamped_m)[:, None]
    if not GROUP_SIZE:
        acc *= tl.load(scales + channel)[None, :]
    if bias is not None:
        acc += tl.load(bias + channel).to(tl.float32)[None, :]
    _store_tile(acc, out, m, rows, tile_n, N, GATED, ADD_TO_OUT)


def _matmul_config(rows: int, quantized: bool) -> MatmulConfig:
    if not quantized:
        assert rows <= MAX_UNQUANTIZED_ROWS
        if rows <= 8:
            return MatmulConfig(8, 32, 128, num_warps=4, num_stages=5)
        return MatmulConfig(MAX_UNQUANTIZED_ROWS, 32, 128, num_warps=4, num_stages=4)
    if rows <= 256:
        return MatmulConfig(64, 64, 128, num_warps=4, num_stages=5)
    return MatmulConfig(128, 128, 128, num_warps=8, num_stages=3)


def triton_matmul(
    x: Tensor | Fp8Activations, weight: Fp8Weight, bias: Tensor | None, gated: bool, residual: Tensor | None
) -> Tensor:
    values, channels = x.values if isinstance(x, Fp8Activations) else x, len(weight.values)
    (rows, inputs), width = values.shape, channels // (1 + gated)
    out = values.new_empty(rows, width, dtype=x.dtype) if residual is None else residual
    config = _matmul_config(rows, quantized=isinstance(x, Fp8Activations))
    options = {
        "N": width,
        "K": inputs,
        "GROUP_SIZE": weight.group_size,
        "GATED": gated,
        "ADD_TO_OUT": residual is not None,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": min(config.block_k, weight.group_size or config.block_k),
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        **pdl_options(out.device),
    }
    grid = (triton.cdiv(channels, config.block_n) * triton.cdiv(rows, config.block_m),)
    if isinstance(x, Fp8Activations):
        _w8a8_kernel[grid](values, x.scales, weight.values, weight.scales, bias, out, rows, **options)
    else:
        _w8a16_kernel[grid](values, weight.values, weight.scales, bias, out, rows, WARPS=config.num_warps, **options)
    return out
