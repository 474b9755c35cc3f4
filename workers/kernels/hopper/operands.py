"""How the CUDA kernels are told of their matrices: tensor maps for the copies, and wgmma's register lists."""

import ctypes
import functools

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from vattn.workers.kernels.hopper.compiler import PTX, checked

SWIZZLED = 128  # bytes in a row of wgmma's operands


def tensor_map(matrix: Tensor, box_rows: int, box_bytes: int = SWIZZLED) -> bytes:
    """For copies of so many rows and bytes. Columns count in bytes if it is swizzled, and else in words of 8."""
    (rows, columns), size = matrix.shape, matrix.element_size()
    stride = matrix.stride(0) if rows > 1 else columns  # torch leaves a single row's arbitrary
    return _tensor_map(matrix.data_ptr(), (columns * size, rows), (stride * size,), (box_bytes, box_rows))


def token_map(plane: Tensor, token_bytes: int) -> bytes:
    """For swizzled copies of so many bytes from where any token begins, in a [slots, tokens, ...] of the cache."""
    box, strides = (SWIZZLED, token_bytes // SWIZZLED), (SWIZZLED, plane.stride(1) * plane.element_size())
    return _tensor_map(plane.data_ptr(), (*box, plane.shape[:2].numel()), strides, (*box, 1))


@functools.lru_cache(16384)
def _tensor_map(address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    """The innermost dimension comes first, and counts in bytes."""
    word, swizzle = (1, "128B") if box[0] == SWIZZLED else (8, "NONE")  # a box has at most 256 words in a row
    made = checked(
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
    return ctypes.string_at(made.getPtr(), 128)


def wgmma(
    macro: str, dtype: torch.dtype, result: str, columns: int, held: bool = False, transposed: bool = False
) -> dict[str, str]:
    """Defines macro(a, b, onto): `result` [64, columns] = a [64, 32 bytes] @ b.T, plus what it held if `onto`.

    a and b are `operand`s, unless a is `held` in four registers. The instruction lists every register of the result,
    which C++ cannot spell for any size.
    """
    sums, name = columns // 2, PTX[dtype]
    inputs = [*([f'"r"((a)[{i}])' for i in range(4)] if held else ['"l"(a)']), '"l"(b)', '"r"(onto)']
    *names, b, onto = (f"%{i}" for i in range(sums + len(inputs)))
    a = f"{{{', '.join(names[sums:])}}}" if held else names[sums]
    transposes = "" if dtype.itemsize == 1 else f"{'' if held else ', 0'}, {+transposed}"
    operands = f"{{{', '.join(names[:sums])}}}, {a}, {b}, p, 1, 1{transposes}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // dtype.itemsize}.f32.{name}.{name} {operands};"
    outputs = ", ".join(f'"+f"({result}[{i}])' for i in range(sums))
    text = f"{{ .reg .pred p; setp.ne.b32 p, {onto}, 0; {instruction} }}"
    return {f"{macro}(a, b, onto)": f'asm volatile("{text}" : {outputs} : {", ".join(inputs)})'}
