"""MXFP4: 4-bit floats, with a power of two for each 32 inputs. gpt-oss and compressed-tensors store it differently."""

from vattn.workers.kernels.packed.layout import Encoding
from vattn.workers.layers.quant.four_bit.stored import Module, Nibbles, StoredMatrix

GROUP_SIZE = 32


def find_mxfp4(module: Module) -> StoredMatrix | None:
    if (
        stacked := module.stacked
    ) and f"{module.name}_blocks" in module.checkpoint:  # gpt-oss: a tensor for all experts
        read, shape = module.checkpoint.read_checked, (stacked.experts, module.outputs, -(-module.inputs // GROUP_SIZE))
        pairs = read(f"{module.name}_blocks", ("U8",), (*shape, GROUP_SIZE // 2))[stacked.expert].flatten(1)
        scales = read(f"{module.name}_scales", ("U8",), shape)[stacked.expert]
    elif module.has("weight_packed"):
        pairs = module.tensor("weight_packed", ("U8",), module.outputs, -(-module.inputs // 2))
        scales = module.tensor("weight_scale", ("U8",), module.outputs, None)
    else:
        return None
    return StoredMatrix(Encoding.MXFP4, Nibbles(pairs, 1), scales, module.groups(scales.shape[1]))
