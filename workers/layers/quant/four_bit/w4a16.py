"""compressed-tensors' `pack-quantized` integers, as llm-compressor writes them for W4A16."""

from vattn.workers.checkpoint.reader import FLOAT_DTYPES
from vattn.workers.kernels.packed.layout import Encoding
from vattn.workers.layers.quant.four_bit.stored import Module, Nibbles, StoredMatrix, words


def find_w4a16(module: Module) -> StoredMatrix | None:
    """Its codes and zero points are signed integers plus 8, which cancels in their difference."""
    if not module.has("weight_packed"):
        return None
    codes = Nibbles(module.tensor("weight_packed", ("I32",), module.outputs, words(module.inputs)), 1)
    scales, zeros = module.tensor("weight_scale", FLOAT_DTYPES, module.outputs, None), None
    if module.has("weight_zero_point"):
        zeros = Nibbles(module.tensor("weight_zero_point", ("I32",), words(module.outputs), scales.shape[1]), 0)
    return StoredMatrix(Encoding.INT4, codes, scales, module.groups(scales.shape[1], "weight_g_idx"), zeros)
