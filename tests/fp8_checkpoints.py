"""Writes a small model in the published FP8 formats, and beside it the same weights dequantised."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.text_models import change_json


def compressed(strategy, static=False, **weights):
    floats = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": floats | {"strategy": strategy, "dynamic": False, "block_structure": None} | weights,
        "input_activations": floats | {"strategy": "tensor" if static else "token", "dynamic": not static},
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


FORMATS = {  # the config, a scale's name, and its shape or the block that it serves
    "tensor": (compressed("tensor", static=True), "weight_scale", (1,)),
    "channel": (compressed("channel"), "weight_scale", (1, 10**6)),
    "block": (compressed("block", block_structure=[128, 128]), "weight_scale", (128, 128)),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", ()),
    "qwen": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]},
        "weight_scale_inv",
        (128, 128),
    ),
}
QWEN_UNQUANTIZED = ("lm_head", "in_proj_a", "in_proj_b", "in_proj_ba")  # in Qwen's own FP8 checkpoints


def quantise(weight, block):
    """The values, a scale for each block, and the two multiplied. The scales differ widely, so that a mix-up shows."""
    rows, columns = (min(size, whole) for size, whole in zip(block, weight.shape, strict=True))
    tops = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (tops / 448 * (1.01 + 7 * torch.rand_like(tops))).bfloat16()
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def save_fp8(source, form, ignore=("lm_head",), more=None):
    """Returns the folders of the FP8 checkpoint, which also has the tensors in `more`, and of its dequantised twin."""
    config, scale_name, block = FORMATS[form]
    stored, wide = dict(more or {}), {}
    torch.manual_seed(0)
    for name, weight in load_file(Path(source) / "model.safetensors").items():
        stored[name] = wide[name] = weight
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and not module.endswith((*ignore, "embed_tokens", ".gate", "_gate")):
            stored[name], scales, wide[name] = quantise(weight, block if len(block) == 2 else weight.shape)
            stored[f"{module}.{scale_name}"] = scales if len(block) == 2 else scales.float().view(block)
            if len(block) < 2:
                stored[f"{module}.input_scale"] = torch.full(block, 0.05)
    folders = f"{source}-{form}", f"{source}-{form}-wide"
    for folder, tensors in zip(folders, (stored, wide), strict=True):
        shutil.copytree(source, folder)
        save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    listed = "ignore" if config["quant_method"] == "compressed-tensors" else "ignored_layers"
    change_json(Path(folders[0]) / "config.json", quantization_config=config | {listed: list(ignore)})
    return folders
