"""Attention for spans of many queries, by csrc/prefill.cu."""

import functools
import math

import torch
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import Kernel, processors, types
from vattn.workers.kernels.hopper.operands import tensor_map, wgmma

TILE, COPY_TOKENS = 128, 32  # tokens that are multiplied at a time, and that are copied at a time
NO_WINDOW = 2**31 - 1


@functools.cache
def _kernel(dtype: torch.dtype, stored: torch.dtype, heads: int, kv_heads: int, dim: int) -> Kernel:
    constants = types(dtype, stored) | {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "PIECE": COPY_TOKENS}
    constants |= {"SCALE": f"{dim**-0.5 * math.log2(math.e)}f"}
    constants |= wgmma("SCORE", stored, "scores", TILE, held=True)
    constants |= wgmma("WEIGH", dtype if stored == dtype else torch.float16, "sum", dim, held=True, transposed=True)
    return Kernel("prefill", 384, 4 * TILE * dim, constants)


def prefill(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: tuple[Tensor, Tensor, Tensor],
    window: int | None,
    spare: Tensor | None,
) -> Tensor:
    """`tables` has where each span's queries begin, where its keys do, and how many those are."""
    q, out = q.contiguous(), q.new_empty(q.shape)
    maps = (tensor_map(plane.view(-1, plane.shape[2:].numel()), COPY_TOKENS) for plane in (keys, values))
    kernel = _kernel(q.dtype, keys.dtype, q.shape[1], *keys.shape[2:])
    kernel(processors(q.device) // 2 * 2, *maps, q, out, *tables, spare, len(tables[2]), window or NO_WINDOW)
    return out
