"""Copies K and V out of an FP8 cache into 16 bits, for attention back ends that cannot read FP8."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options


@triton.jit(do_not_specialize=["out_tokens"])
def _dequantize_cache_kernel(
    key_address: tl.int64,
    value_address: tl.int64,
    sources: tl.tensor,  # [spans, 3]: the reqId, the first token, and the number of tokens
    out_keys: tl.tensor,  # [spans, out_tokens, WIDTH]
    out_values: tl.tensor,
    out_tokens: tl.int32,
    SLOT_TOKENS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,  # kv_heads * head_dim
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    span, start = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_TOKENS
    source = sources + span * 3
    count = tl.load(source + 2)
    if start < count:
        keys = cache_pointer(key_address, out_keys, WIDTH, True)
        values = cache_pointer(value_address, out_keys, WIDTH, True)
        token, column = start + tl.arange(0, BLOCK_TOKENS)[:, None], tl.arange(0, BLOCK_WIDTH)[None, :]
        mask = (token < count) & (column < WIDTH)
        offsets = (tl.load(source).to(tl.int64) * SLOT_TOKENS + tl.load(source + 1) + token) * TOKEN_STRIDE + column
        out_offsets = (span * out_tokens + token) * WIDTH + column
        k, v = tl.load(keys + offsets, mask), tl.load(values + offsets, mask)
        tl.store(out_keys + out_offsets, upcast(k, out_keys.dtype.element_ty), mask)
        tl.store(out_values + out_offsets, upcast(v, out_keys.dtype.element_ty), mask)


def dequantize_cache(keys: Tensor, values: Tensor, sources: Tensor, out_keys: Tensor, out_values: Tensor) -> None:
    width, (spans, out_tokens) = keys.shape[2:].numel(), out_keys.shape[:2]
    block_width = triton.next_power_of_2(width)
    block_tokens = max(4096 // block_width, 1)
    _dequantize_cache_kernel[(triton.cdiv(out_tokens, block_tokens), spans)](
        keys.data_ptr(),
        values.data_ptr(),
        sources,
        out_keys,
        out_values,
        out_tokens,
        SLOT_TOKENS=keys.shape[1],
        TOKEN_STRIDE=keys.stride(1),
        WIDTH=width,
        BLOCK_WIDTH=block_width,
        BLOCK_TOKENS=block_tokens,
        **pdl_options(out_keys.device),
    )
