"""Widens a tile of packed weights to 16 bits inside a Triton kernel.

A GPU's conversion from an integer is slower than reading the memory. So a code's bits are put in a float's places, and
arithmetic in 16 bits does the rest. Only the multiplication by an INT4 scale rounds.
"""

import triton
import triton.language as tl

from vattn.workers.kernels.packed.layout import BLOCK
from vattn.workers.kernels.triton_ops.fp8_upcast import INTERPRETED

QUARTER = tl.constexpr(BLOCK // 4)  # the words of a block, and the columns that one shift of them gives


@triton.jit
def first_entry(block: tl.tensor, ENCODING: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """Where a block's scales begin, among a channel's entries of `PackedWeight.scales`."""
    return block * ((4 * QUARTER if ENCODING == "int4" else QUARTER) // GROUP_SIZE)


@triton.jit
def _as_float(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int16).to(dtype, bitcast=True)


@triton.constexpr_function
def code_bits_ptx(index: int, is_int: bool, mantissa: int, bias: int) -> str:
    """`_code_bits` for the two words in a register. The compiler would take the words apart, which triples the work."""
    if is_int:  # lop3 with 0xEA is (a & b) | c
        power = 0x10001 * (bias + mantissa << mantissa)
        return f"{{ .reg .b32 t; shr.b32 t, $1, {4 * index}; lop3.b32 $0, t, 0xF000F, {power:#x}, 0xEA; }}"
    if mantissa == 7:  # One multiplication copies the code to the sign's place and the magnitude's, which lie apart.
        low = 4 * (index % 2)
        return (
            f"{{ .reg .b32 t; shr.b32 t, $1, {4 * index - low}; and.b32 t, t, {0xF000F << low:#x}; "
            f"mul.lo.u32 t, t, {0x1040 >> low:#x}; and.b32 $0, t, 0x81C081C0; }}"
        )
    return (
        f"{{ .reg .b32 t, u; shl.b32 t, $1, {12 - 4 * index}; shr.b32 u, t, {13 - mantissa}; "
        f"and.b32 t, t, 0x80008000; lop3.b32 $0, u, {0x70007 << mantissa - 1:#x}, t, 0xEA; }}"
    )


@triton.jit
def _code_bits(
    words: tl.tensor, INDEX: tl.constexpr, IS_INT: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr
) -> tl.tensor:
    """Each word's code, as the bits of a 16-bit float with this many bits of mantissa and this exponent bias.

    That float is 2**MANTISSA plus an integer code, or else an E2M1 code's value over 2**(BIAS - 1).
    """
    if not INTERPRETED:  # Triton's interpreter cannot run PTX
        ptx: tl.constexpr = code_bits_ptx(INDEX, IS_INT, MANTISSA, BIAS)
        bits = tl.inline_asm_elementwise(ptx, "=r,r", [words], dtype=tl.int16, is_pure=True, pack=2)
    elif IS_INT:
        bits = (words >> 4 * INDEX) & 15 | (BIAS + MANTISSA) << MANTISSA
    else:
        on_top = words << 12 - 4 * INDEX
        bits = on_top & -0x8000 | (on_top >> 13 - MANTISSA) & (7 << MANTISSA - 1)
    return bits


@triton.jit
def widen_tile(
    words: tl.tensor,  # [channels, some of one block's words], which lie in one group in each quarter
    entries: tl.tensor,  # [channels]: pointers to the block's first entry of `PackedWeight.scales`, as int32
    COLUMN: tl.constexpr,  # of the block, where the tile begins
    N: tl.constexpr,  # all the matrix's channels
    ENCODING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """The result has the shape of `words`, and lacks the channels' own scales."""
    mantissa: tl.constexpr = 7 if dtype == tl.bfloat16 else 10
    bias: tl.constexpr = 127 if dtype == tl.bfloat16 else 15
    group: tl.constexpr = COLUMN // GROUP_SIZE
    number = _as_float(_code_bits(words, COLUMN // QUARTER, ENCODING == "int4", mantissa, bias), dtype)
    if ENCODING == "int4":
        entry = tl.load(entries + group * N)[:, None]
        number, scale = number - (_as_float(entry >> 16, dtype) + 2.0**mantissa), _as_float(entry, dtype)
    else:
        number *= 2.0 ** (bias - 1)
        byte = (tl.load(entries + group // 4 * N)[:, None] >> group % 4 * 8) & 255
        if ENCODING == "mxfp4":
            scale = (byte << 23).to(tl.float32, bitcast=True).to(dtype)
        else:  # e4m3's bits, in float16's places, are its value over 2**8. So no GPU needs FP8 instructions.
            scale = (_as_float(byte << 7, tl.float16).to(tl.float32) * 256.0).to(dtype)
    return number * scale
