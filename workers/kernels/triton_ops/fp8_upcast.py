"""Converts FP8 to 16 bits inside a Triton kernel. Every conversion here is exact."""

import triton
import triton.language as tl

# The hardware converts to bfloat16 through float16, one number at a time, which is slower than reading the memory.
# This PTX converts four. It sign-extends each byte to 16 bits, shifts the exponent and the mantissa into place, and
# multiplies by 2^120, the difference between the exponent biases.
TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 low, high, factor, zero;
mov.b32 factor, 0x7B807B80;
mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x9180;
prmt.b32 high, $2, 0, 0xB3A2;
shl.b32 low, low, 4;
shl.b32 high, high, 4;
and.b32 low, low, 0x87F087F0;
and.b32 high, high, 0x87F087F0;
fma.rn.bf16x2 $0, low, factor, zero;
fma.rn.bf16x2 $1, high, factor, zero;
}""")
# This PTX converts bytes 0 and 2 of a register (given "a"), or bytes 1 and 3 (given "b"), to two float16.
_TWO = "{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $1, 0, 0x3120; mov.b32 {a, b}, t; cvt.rn.f16x2.e4m3x2 $0, %s; }"
EVEN_BYTES, ODD_BYTES = tl.constexpr(_TWO % "a"), tl.constexpr(_TWO % "b")
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def upcast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x.to(dtype), with a faster way from FP8 to bfloat16."""
    if x.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        raw = x.to(tl.int8, bitcast=True)
        result = tl.inline_asm_elementwise(TO_BFLOAT16, "=r,=r,r", [raw], dtype=tl.bfloat16, is_pure=True, pack=4)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def upcast_pairs(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes int16 that hold two FP8 numbers each. Returns the even numbers and the odd ones, in float16.

    FP8 is loaded in pairs because ldmatrix can transpose only 16-bit elements. Bytes would be read one at a time.
    """
    if INTERPRETED:  # Triton's interpreter cannot run PTX
        even = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        odd = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        even = tl.inline_asm_elementwise(EVEN_BYTES, "=r,r", [pairs], dtype=tl.float16, is_pure=True, pack=2)
        odd = tl.inline_asm_elementwise(ODD_BYTES, "=r,r", [pairs], dtype=tl.float16, is_pure=True, pack=2)
    return even, odd
