"""Passes the KV cache, which is a virtual tensor, to a Triton kernel.

Triton's launcher refuses a pointer with no memory behind it, and the cache's first byte has none whenever slot 0 is
empty. So the kernels take `tensor.data_ptr()` as an integer, and turn it into a pointer themselves.
"""

import triton
import triton.language as tl


@triton.jit
def cache_pointer(address: tl.tensor, like: tl.tensor, DIM: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """The address as a pointer to FP8 if FP8 is set, and otherwise as a pointer of the same type as `like`.

    If rows of DIM elements stay aligned to 16 bytes, the compiler is told so, and can then vectorise loads and stores.
    """
    pointer = address.to(tl.pointer_type(tl.float8e4nv) if FP8 else like.dtype)
    if DIM % (16 if FP8 else 8) == 0:
        pointer = tl.multiple_of(pointer, 16)
    return pointer
