"""Launches csrc/prefill.cu: causal attention for spans of many queries."""

import functools
import math

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import Kernel, dtype_macros, num_sms
from vattn.workers.kernels.hopper.operands import tensor_map, wgmma_macro

BLOCK_ROWS = 128  # queries that a block attends with
COPY_TOKENS = 32  # tokens in one TMA copy; the kernel reads up to the next multiple of this past a span's end
NO_WINDOW = 2**31 - 1


@functools.cache
def _kernel(
    dtype: torch.dtype,
    stored: torch.dtype,
    gqa_ratio: int,
    dim: int,
    softcap: float = 0,
    sinks: bool = False,
) -> Kernel:
    pv_dtype = dtype if stored == dtype else torch.float16  # the kernel converts an FP8 V to float16
    # The tokens in a stage, and the shared memory for queries that are too long for the registers.
    tile, query_bytes = (128, 0) if dim <= 128 else (64, BLOCK_ROWS * dim * dtype.itemsize)
    macros = dtype_macros(dtype, stored) | {"GROUP": gqa_ratio, "DIM": dim}
    macros |= {"TILE": tile, "QUERY_BYTES": query_bytes, "SOFTCAP": f"{float(softcap)}f", "SINKS": int(sinks)}
    macros |= {"COPY_TOKENS": COPY_TOKENS, "SCALE": f"{dim**-0.5 * math.log2(math.e)}f"}
    macros |= wgmma_macro("WGMMA_QK", stored, "scores", tile, a_in_registers=not query_bytes)
    macros |= wgmma_macro("WGMMA_PV", pv_dtype, "acc", dim, a_in_registers=True, transpose_b=True)
    return Kernel("prefill", threads=384, stage_bytes=4 * tile * dim, macros=macros, other_bytes=query_bytes)


def prefill(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: tuple[Tensor, Tensor, Tensor],
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    reserve_sms: Tensor | None,
) -> Tensor:
    """`tables` has FlashAttention's cu_seqlens_q, cu_seqlens_k and seqused_k.

    `reserve_sms` is one int32 on the device. If it is not zero, a third of the SMs are left to decode attention.
    """
    q, out = q.contiguous(), q.new_empty(q.shape)
    maps = (tensor_map(cache.view(-1, cache.shape[2:].numel()), COPY_TOKENS) for cache in (keys, values))
    kv_heads, dim = keys.shape[2:]
    kernel = _kernel(q.dtype, keys.dtype, q.shape[1] // kv_heads, dim, softcap or 0, sinks is not None)
    blocks = num_sms(q.device) // 2 * 2  # in clusters of two
    kernel(blocks, *maps, q, out, *tables, reserve_sms, len(tables[2]), kv_heads, window or NO_WINDOW, sinks)
    return out
