"""Reads an FP8 cache in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options


@triton.jit(do_not_specialize=["out_tokens"])
def _widen_cache(
    key_address: tl.int64,
    value_address: tl.int64,
    sources: tl.tensor,
    out_keys: tl.tensor,
    out_values: tl.tensor,
    out_tokens: tl.int32,
    SLOT_TOKENS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    span, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * TOKENS
    source = sources + span * 3
    count = tl.load(source + 2)
    if first < count:
        keys = cache_pointer(key_address, out_keys, WIDTH, True)
        values = cache_pointer(value_address, out_keys, WIDTH, True)
        token, column = first + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK)[None, :]
        inside = (token < count) & (column < WIDTH)
        at = (tl.load(source).to(tl.int64) * SLOT_TOKENS + tl.load(source + 1) + token) * STRIDE + column
        to = (span * out_tokens + token) * WIDTH + column
        k, v = tl.load(keys + at, inside), tl.load(values + at, inside)
        tl.store(out_keys + to, upcast(k, out_keys.dtype.element_ty), inside)
        tl.store(out_values + to, upcast(v, out_keys.dtype.element_ty), inside)


def dequantize_cache(keys: Tensor, values: Tensor, sources: Tensor, out_keys: Tensor, out_values: Tensor) -> None:
    width, (spans, out_tokens) = keys.shape[2:].numel(), out_keys.shape[:2]
    block = triton.next_power_of_2(width)
    tokens = max(4096 // block, 1)
    shape = (out_tokens, keys.shape[1], keys.stride(1), width, block, tokens)
    _widen_cache[(triton.cdiv(out_tokens, tokens), spans)](
        keys.data_ptr(), values.data_ptr(), sources, out_keys, out_values, *shape, **pdl_options(out_keys.device)
    )
