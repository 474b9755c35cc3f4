"""Hands a virtual tensor to a Triton kernel.

Triton's launcher refuses a pointer with no memory behind it, as a cache's first byte is whenever slot 0 is empty.
So kernels take `tensor.data_ptr()` as an integer.
"""

import triton
import triton.language as tl


@triton.jit
def cache_pointer(address: tl.tensor, like: tl.tensor, DIM: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """The address as a pointer to FP8, or of `like`'s type. Loads are wide only if DIM elements keep it aligned."""
    result = address.to(tl.pointer_type(tl.float8e4nv) if FP8 else like.dtype)
    if DIM % (16 if FP8 else 8) == 0:
        result = tl.multiple_of(result, 16)
    return result
