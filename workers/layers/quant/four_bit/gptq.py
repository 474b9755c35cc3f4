"""The layout of AutoGPTQ and GPTQModel. With activation order (`desc_act`), a group's inputs are not adjacent."""

from dataclasses import replace

from vattn.workers.checkpoint.reader import FLOAT_DTYPES
from vattn.workers.kernels.packed.layout import Encoding
from vattn.workers.layers.quant.four_bit.stored import Module, Nibbles, StoredMatrix, words


def find_gptq_v2(module: Module) -> StoredMatrix | None:
    if not module.has("qweight"):
        return None
    module.checkpoint.excuse_if_zero(f"{module.name}.bias")  # AutoGPTQ gives a bias to layers that have none
    codes = Nibbles(module.tensor("qweight", ("I32",), words(module.inputs), module.outputs).T, 1)
    scales = module.tensor("scales", FLOAT_DTYPES, None, module.outputs)
    zeros = Nibbles(module.tensor("qzeros", ("I32",), len(scales), words(module.outputs)).T, 0)
    return StoredMatrix(Encoding.INT4, codes, scales.T, module.groups(len(scales), "g_idx"), zeros)


def find_gptq(module: Module) -> StoredMatrix | None:
    """The first version stores each zero point less one. One of 0 borrows from the next, so whole words are added."""
    matrix = find_gptq_v2(module)
    return matrix and matrix.zeros and replace(matrix, zeros=Nibbles(matrix.zeros.words + 0x11111111, 0))
