"""AutoAWQ's GEMM layout."""

from vattn.workers.checkpoint.reader import FLOAT_DTYPES
from vattn.workers.kernels.packed.layout import Encoding
from vattn.workers.layers.quant.four_bit.stored import Module, Nibbles, StoredMatrix, words

PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word has eight outputs: first the even ones, and then the odd ones


def find_awq(module: Module) -> StoredMatrix | None:
    if not module.has("qweight"):
        return None
    codes = Nibbles(module.tensor("qweight", ("I32",), module.inputs, words(module.outputs)).T, 0, PLACES)
    scales = module.tensor("scales", FLOAT_DTYPES, None, module.outputs)
    zeros = Nibbles(module.tensor("qzeros", ("I32",), len(scales), words(module.outputs)).T, 0, PLACES)
    return StoredMatrix(Encoding.INT4, codes, scales.T, module.groups(len(scales)), zeros)
