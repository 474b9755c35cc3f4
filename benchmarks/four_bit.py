"""Rounds a checkpoint's matrices to the nearest 4-bit values, and writes them in a published format.

It has no calibration, so it is for tests and for benchmarks/perplexity.py. A real quantiser loses less.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of the 4-bit floats; a code's highest bit is the sign
NEVER_QUANTIZED = ("embed_tokens", ".gate", "_gate")
Written = tuple[dict[str, Tensor], Tensor]  # a layer's tensors, and the weight that they stand for


def _in_words(codes: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    eights = F.pad(codes.long(), (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))[:, :, order]
    return (eights << 4 * torch.arange(8)).sum(2).int()


def _over_groups(weight: Tensor, groups: Tensor, reduce: str) -> Tensor:
    return weight.new_zeros(len(weight), int(groups.max()) + 1).scatter_reduce(
        1, groups.expand_as(weight), weight, reduce
    )


def _integers(weight: Tensor, groups: Tensor, symmetric: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes, the scales, the zero points, and the rounded weight."""
    high = _over_groups(weight.abs() if symmetric else weight, groups, "amax")
    low = -high if symmetric else _over_groups(weight, groups, "amin")
    scales = ((high - low) / 15).clamp(min=1e-5).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def _floats(weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The packed codes, and the rounded weight."""
    nearest = torch.bucketize(weight.abs() / scales, (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2)
    codes = nearest + 8 * (weight < 0)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), MAGNITUDES[nearest] * weight.sign() * scales


def _w4a16(weight: Tensor, groups: Tensor) -> Written:
    codes, scales, _, wide = _integers(weight, groups, symmetric=True)
    return {"weight_packed": _in_words(codes), "weight_scale": scales, "weight_shape": torch.tensor(wide.shape)}, wide


def _awq(weight: Tensor, groups: Tensor) -> Written:
    (codes, scales, zeros, wide), order = _integers(weight, groups, symmetric=False), (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _in_words(codes.T, order), "qzeros": _in_words(zeros.T, order), "scales": scales.T}, wide


def _gptq(weight: Tensor, groups: Tensor) -> Written:
    """A random order stands in for that of the activations. Layers with the same input get the same one."""
    groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
    codes, scales, zeros, wide = _integers(weight, groups, symmetric=False)
    tensors = {"qweight": _in_words(codes).T, "qzeros": _in_words(zeros.T) - 0x11111111, "scales": scales.T}
    return tensors | {"g_idx": groups.int()}, wide


def _mxfp4(weight: Tensor, groups: Tensor) -> Written:
    exponents = (_over_groups(weight.abs(), groups, "amax").clamp(min=1e-30).log2().floor() - 2).clamp(-127, 127)
    packed, wide = _floats(weight, exponents.exp2()[:, groups])
    return {"weight_packed": packed, "weight_scale": (exponents + 127).byte()}, wide


def _modelopt(weight: Tensor, groups: Tensor) -> Written:
    factor = weight.abs().max() / (6 * 448)
    scales = (_over_groups(weight.abs(), groups, "amax") / 6 / factor).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    packed, wide = _floats(weight, scales.float()[:, groups] * factor)
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.ones(())}, wide


def _nvfp4(weight: Tensor, groups: Tensor) -> Written:
    tensors, wide = _modelopt(weight, groups)
    scales = {"weight_global_scale": 1 / tensors["weight_scale_2"][None], "input_global_scale": torch.ones(1)}
    return {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"], **scales}, wide


def compressed_config(kind: str, strategy: str, layout: str, group_size: int) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": kind, "symmetric": True, "strategy": strategy, "group_size": group_size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


class Form(NamedTuple):
    write: Callable[[Tensor, Tensor], Written]
    group_size: int
    config: dict[str, Any]


FORMS = {
    "w4a16": Form(_w4a16, 64, compressed_config("int", "group", "pack-quantized", 64)),
    "awq": Form(_awq, 64, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}),
    "gptq": Form(_gptq, 64, {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True, "sym": False}),
    "mxfp4": Form(_mxfp4, 32, compressed_config("float", "group", "mxfp4-pack-quantized", 32)),
    "nvfp4": Form(_nvfp4, 16, compressed_config("float", "tensor_group", "nvfp4-pack-quantized", 16)),
    "modelopt": Form(_modelopt, 16, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def save_four_bit(
    source: Path, form: str, folder: Path, twin: Path | None = None, ignore: tuple[str, ...] = ("lm_head",)
) -> None:
    """`twin` gets the same weights, dequantised. Layers whose names end as in `ignore` stay as they are."""
    write, group_size, quantization = FORMS[form]
    stored, wide = {}, {}
    for file in source.glob("*.safetensors"):
        for name, weight in load_file(file).items():
            layer = name.removesuffix(".weight")
            if weight.dim() != 2 or layer.endswith((*ignore, *NEVER_QUANTIZED)):
                stored[name] = wide[name] = weight
                continue
            tensors, wide[name] = write(weight.float(), torch.arange(weight.shape[1]) // group_size)
            stored |= {f"{layer}.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    config = json.loads((source / "config.json").read_text())
    for target, tensors, more in (folder, stored, {"quantization_config": quantization}), (twin, wide, {}):
        if target:
            target.mkdir(exist_ok=True)
            save_file(tensors, target / "model.safetensors", {"format": "pt"})
            (target / "config.json").write_text(json.dumps(config | more))
