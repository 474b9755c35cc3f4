"""Hands a virtual tensor to a Triton kernel.

Triton's launcher refuses a pointer with no memory behind it, as a cache's first byte is whenever slot 0 is empty.
So kernels take `tensor.data_ptr()` as an integer.
"""

import triton
import triton.language as tl


@triton.jit
def pointer(address: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The address as a pointer of `like`'s type. Loads are wide only if it is known to be aligned to 16 bytes."""
    result = address.to(like.dtype)
    if ALIGNED:
        result = tl.multiple_of(result, 16)
    return result
