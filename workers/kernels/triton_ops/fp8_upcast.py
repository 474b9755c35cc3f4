"""From FP8 to 16 bits, inside a Triton kernel."""

import triton
import triton.language as tl

# The chip's own way to bfloat16 leads through float16, one number at a time, and cannot keep up with its memory.
# This extends each byte's sign to 16 bits, moves the rest into place, and multiplies by 2^120 to mend the exponent.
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
PICK = "{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $1, 0, 0x3120; mov.b32 {a, b}, t; cvt.rn.f16x2.e4m3x2 $0, %s; }"
FIRSTS, SECONDS = tl.constexpr(PICK % "a"), tl.constexpr(PICK % "b")
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def upcast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """It is exact. Whatever is not FP8, or is wanted as FP8, stays as it is."""
    if x.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        raw = x.to(tl.int8, bitcast=True)
        result = tl.inline_asm_elementwise(TO_BFLOAT16, "=r,=r,r", [raw], dtype=tl.bfloat16, is_pure=True, pack=4)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def upcast_pairs(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of int16 that hold two FP8 each: the first ones and the second ones, in float16.

    Shared memory can transpose only 16-bit elements as it is read. Bytes would be read one at a time.
    """
    if INTERPRETED:  # the same, in more instructions
        first = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        second = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        first = tl.inline_asm_elementwise(FIRSTS, "=r,r", [pairs], dtype=tl.float16, is_pure=True, pack=2)
        second = tl.inline_asm_elementwise(SECONDS, "=r,r", [pairs], dtype=tl.float16, is_pure=True, pack=2)
    return first, second
