"""NVFP4: 4-bit floats, with an FP8 scale for each 16 inputs and a float32 one for the whole matrix."""

import torch

from vattn.workers.kernels.packed.layout import Encoding
from vattn.workers.layers.quant.four_bit.stored import Module, Nibbles, StoredMatrix


def find_nvfp4(module: Module) -> StoredMatrix | None:
    """compressed-tensors stores what to divide the matrix by, and ModelOpt what to multiply it by."""
    if module.has(name := "weight_packed"):
        factor = 1 / module.scalar("weight_global_scale")
    elif module.has(name := "weight", "U8"):
        factor = module.scalar("weight_scale_2")
    else:
        return None
    codes = Nibbles(module.tensor(name, ("U8",), module.outputs, -(-module.inputs // 2)), 1)
    scales = module.tensor("weight_scale", ("F8_E4M3",), module.outputs, None).view(torch.uint8)
    return StoredMatrix(Encoding.NVFP4, codes, scales, module.groups(scales.shape[1]), factor=factor)
