"""Writes samples.safetensors: one small matrix as each format's own library packs it, and the weight that it means.

The suite needs none of these libraries, so install them in an environment of their own. The file was written with
compressed-tensors 0.20.1, nvidia-modelopt 0.49.0, and, installed with --no-deps, autoawq 0.2.9 and auto-gptq 0.7.1.
"""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP = 32, 96, 32


def import_alone(name):
    """A module without its packages' __init__.py, which import much that is not installed."""
    top, *parts = name.split(".")
    folder = Path((sys.modules.get(top) or importlib.util.module_from_spec(importlib.util.find_spec(top))).__path__[0])
    for depth in range(len(parts)):
        package = sys.modules.setdefault(key := ".".join([top, *parts[:depth]]), types.ModuleType(key))
        package.__path__ = [str(folder.joinpath(*parts[:depth]))]
    return importlib.import_module(name)


def random_linear():
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    linear.weight.normal_().mul_(torch.rand(OUTPUTS, 1) + 0.1)
    return linear


def compressed(preset, **changes):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = torch.nn.Sequential(layer := random_linear()), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    weight, whole = layer.weight.data, None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
    groups = weight.unflatten(1, (-1, args.group_size or INPUTS))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), args, global_scale=whole)
    layer.weight_scale.data, layer.weight_zero_point.data = scales, zeros
    wide = fake_quantize(weight, scales, zeros, args, global_scale=whole)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return layer.state_dict(), wide, compressor.quantization_config.model_dump(mode="json")


def on_a_grid(groups):
    """A layer whose weights are exactly what some codes, scales and zero points mean. Packing must find the codes."""
    linear, shape = random_linear(), (OUTPUTS, INPUTS // GROUP)
    scales, zeros = (torch.rand(shape) + 0.1).half().float(), torch.randint(1, 16, shape).float()
    linear.weight.copy_((torch.randint(16, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups])
    return linear, scales, zeros


def awq():
    linear, scales, zeros = on_a_grid(torch.arange(INPUTS) // GROUP)
    kind = import_alone("awq.modules.linear.gemm").WQLinear_GEMM
    layer = kind.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    return layer.state_dict(), linear.weight.data, {"quant_method": "awq", "bits": 4, "group_size": GROUP}


def gptq():
    linear, scales, zeros = on_a_grid(groups := torch.randperm(INPUTS) // GROUP)
    layer = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(4, GROUP, INPUTS, OUTPUTS, True)
    layer.pack(linear, scales, zeros, groups.int())
    return layer.state_dict(), linear.weight.data, {"quant_method": "gptq", "bits": 4, "group_size": GROUP}


def modelopt():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, factor = NVFP4QTensor.quantize(random_linear().weight.data, 16)
    wide = packed.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
    config = convert_hf_quant_config_format({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": factor}, wide, config


if __name__ == "__main__":
    torch.manual_seed(0)
    samples = {
        "w4a16": compressed("W4A16", group_size=GROUP),
        "w4a16_asymmetric": compressed("W4A16_ASYM", group_size=GROUP),
        "w4a16_by_channel": compressed("W4A16", strategy="channel", group_size=None),
        "mxfp4": compressed("MXFP4A16"),
        "nvfp4": compressed("NVFP4A16"),
        "awq": awq(),
        "gptq": gptq(),
        "gptq_again": gptq(),
        "modelopt": modelopt(),
    }
    tensors = {
        f"{name}.{key}": tensor.contiguous()
        for name, (stored, wide, _) in samples.items()
        for key, tensor in {**stored, "dequantized": wide}.items()
    }
    configs = {name: json.dumps(config) for name, (_, _, config) in samples.items()}
    save_file(tensors, Path(__file__).with_name("samples.safetensors"), configs)
