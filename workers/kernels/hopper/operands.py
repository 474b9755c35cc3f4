"""Describes matrices to the CUDA kernels: tensor maps for TMA's copies, and the register lists of wgmma."""

import ctypes
import functools
from collections.abc import Iterable

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import PTX_TYPES, checked

SWIZZLE_BYTES = 128  # the width of the swizzle in shared memory, and of a row of wgmma's operands there


def tensor_map(matrix: Tensor, box_rows: int, box_bytes: int = SWIZZLE_BYTES) -> bytes:
    """A tensor map whose box, which is what one TMA copy moves, has `box_rows` rows of `box_bytes`.

    A box that is SWIZZLE_BYTES wide is swizzled, and the kernel gives its column in bytes. Any other box is not
    swizzled, and the kernel gives its column in words of 8 bytes.
    """
    (rows, columns), size = matrix.shape, matrix.element_size()
    stride = matrix.stride(0) if rows > 1 else columns  # in torch, the stride of a single row is arbitrary
    return _tensor_map(matrix.data_ptr(), (columns * size, rows), (stride * size,), (box_bytes, box_rows))


def groups_map(weight: Tensor, groups: int, panels: int, half_distance: int, row_step: int = 1) -> bytes:
    """A tensor map over a contiguous matrix, whose box is [groups, 2 halves, panels, 8 rows, SWIZZLE_BYTES].

    A *group* is the 16 rows that one warp multiplies. The 8 rows of a half are `row_step` apart, and the second half's
    come `half_distance` rows after the first's. A *panel* is SWIZZLE_BYTES of each row.
    """
    row_bytes, group_rows = weight.shape[1] * weight.element_size(), 8 * row_step
    sizes = (SWIZZLE_BYTES, 8, row_step * row_bytes // SWIZZLE_BYTES, 2, len(weight) // group_rows)
    strides = (row_step * row_bytes, SWIZZLE_BYTES, half_distance * row_bytes, group_rows * row_bytes)
    return _tensor_map(weight.data_ptr(), sizes, strides, (SWIZZLE_BYTES, 8, panels, 2, groups))


def token_map(cache: Tensor, token_bytes: int, parts: int) -> bytes:
    """A tensor map over a layer's K or V, [slots, tokens, ...]. Its box is one of `parts` of `token_bytes` each."""
    rows, strides = token_bytes // SWIZZLE_BYTES, (SWIZZLE_BYTES, cache.stride(1) * cache.element_size())
    sizes = SWIZZLE_BYTES, parts * rows, cache.shape[:2].numel()
    return _tensor_map(cache.data_ptr(), sizes, strides, (SWIZZLE_BYTES, rows, 1))


def token_groups_map(cache: Tensor) -> bytes:
    """A tensor map over a layer's K or V, whose box is one head of 8 tokens: [panels, 8 tokens, SWIZZLE_BYTES]."""
    stride, panels = cache.stride(1) * cache.element_size(), cache.shape[3] * cache.element_size() // SWIZZLE_BYTES
    sizes = SWIZZLE_BYTES, cache.shape[:2].numel(), cache.shape[2] * panels
    return _tensor_map(cache.data_ptr(), sizes, (stride, SWIZZLE_BYTES), (SWIZZLE_BYTES, 8, panels))


@functools.lru_cache(16384)
def _tensor_map(address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    """The innermost dimension comes first, and its size is in bytes."""
    word, swizzle = (1, "128B") if box[0] == SWIZZLE_BYTES else (8, "NONE")  # a box has at most 256 words in a row
    encoded = checked(
        cu.cuTensorMapEncodeTiled,
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * word}"),
        len(sizes),
        address,
        [cu.cuuint64_t(size) for size in (sizes[0] // word, *sizes[1:])],
        [cu.cuuint64_t(stride) for stride in strides],
        [cu.cuuint32_t(size) for size in (box[0] // word, *box[1:])],
        [cu.cuuint32_t(1)] * len(sizes),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def wgmma_macro(
    macro: str, dtype: torch.dtype, result: str, columns: int, a_in_registers: bool = False, transpose_b: bool = False
) -> dict[str, str]:
    """Defines `macro`(a, b, accumulate), one wgmma: result = a @ b.T, or result += a @ b.T if `accumulate`.

    `result` names the kernel's float array for [64, columns], and a is [64, 32 bytes]. a and b are shared-memory
    descriptors, unless a is in four registers. If `transpose_b`, the product is a @ b. The macro is written here
    because the instruction lists every register of the result, which C++ cannot do for a size that varies.
    """
    registers, name = columns // 2, PTX_TYPES[dtype]
    inputs = [*([f'"r"((a)[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']), '"l"(b)', '"r"(accumulate)']
    *names, b, accumulate = (f"%{i}" for i in range(registers + len(inputs)))
    a = f"{{{', '.join(names[registers:])}}}" if a_in_registers else names[registers]
    transposes = "" if dtype.itemsize == 1 else f"{'' if a_in_registers else ', 0'}, {+transpose_b}"
    operands = f"{{{', '.join(names[:registers])}}}, {a}, {b}, p, 1, 1{transposes}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // dtype.itemsize}.f32.{name}.{name} {operands};"
    outputs = ", ".join(f'"+f"({result}[{i}])' for i in range(registers))
    text = f"{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; {instruction} }}"
    return {f"{macro}(a, b, accumulate)": f'asm volatile("{text}" : {outputs} : {", ".join(inputs)})'}


def wgmma_macro_by_rows(dtype: torch.dtype, all_rows: Iterable[int], a_in_registers: bool = False) -> dict[str, str]:
    """Defines WGMMA(a, b, accumulate) into `acc`, for a template whose argument ROWS is the number of b's rows."""
    name = "WGMMA(a, b, accumulate)"
    cases = {rows: wgmma_macro("WGMMA", dtype, "acc", rows, a_in_registers)[name] for rows in all_rows}
    return {name: " ".join(f"if constexpr (ROWS == {rows}) {case};" for rows, case in cases.items())}


def gating(gated: bool, gelu: bool) -> int:
    """The dense matmuls' argument `gated`. The activation is SiLU unless `gelu`."""
    return gated * (1 + gelu)
