"""Reads the quantization_config of a model's config.json.

Loading takes only the format and the size of its blocks or groups from there. The tensors themselves show which
matrices are quantised, and whether they have a scale for each tensor, channel or block.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import Json, read_json

SUPPORTED_FORMATS = (
    "vattn runs bfloat16, float16 and float32 weights, FP8 (e4m3) ones with a scale for each tensor, channel or block, "
    "and 4-bit ones in W4A16, AWQ, GPTQ, MXFP4 or NVFP4, whose quant_method is fp8, compressed-tensors, awq, gptq, "
    "mxfp4 or modelopt"
)
QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
MIN_GROUP_SIZE, MAX_GROUP_SIZE = 16, 128  # of 4-bit weights in memory; a larger group repeats its scale
FLOAT4_FORMATS = {16: "nvfp4", 32: "mxfp4"}  # by group size
MODELOPT_BITS = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "NVFP4": 4, "W4A16_NVFP4": 4}  # by quant_algo
EVERY_LAYER, EXPERT = ".*", re.compile(r"\.experts\.(\d+\.)?")
LAYER_PREFIXES = ("model.", "model.language_model.", "language_model.model.")  # the last two are multimodal models'


@dataclass(frozen=True)
class Quantization:
    format: str  # which tells the method in workers/layers/quant that the checkpoint is for it
    block: tuple[int, int] | None = None  # in FP8, the outputs and the inputs that share a scale
    group_size: int = 0  # in 4 bits, the inputs that share a scale; 0 for all of them
    # Regular expressions for layers, each with their weights' bits: 4, 8, or 0 for not quantised. The first
    # that matches counts. They serve only where there are no tensors to look at: dummy weights, and a dry run.
    layers: tuple[tuple[str, int], ...] = ((EVERY_LAYER, 8),)
    method: str = ""  # its quant_method, which is what --quantization names

    def bits(self, name: str) -> int:
        """Of the matrix with this name. The first expert stands for all, also where one tensor has them all."""
        layer = EXPERT.sub(".experts.0.", name.removesuffix(".weight")).replace(".0.gate_up_proj", ".0.gate_proj")
        spellings = [prefix + layer.removeprefix("model.") for prefix in LAYER_PREFIXES]
        return next((n for pattern, n in self.layers if any(re.fullmatch(pattern, each) for each in spellings)), 0)

    def bits_in_memory(self, name: str) -> float:
        """The same, with a 4-bit weight's share of its group's scale and zero point on a GPU."""
        if (bits := self.bits(name)) != 4:
            return bits
        return 4 + (8 if self.format in FLOAT4_FORMATS.values() else 32) / math.gcd(self.group_size, MAX_GROUP_SIZE)


def _settings(raw: Json) -> Json | None:
    """A multimodal model may have them only in its text model's config."""
    text = raw.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    return raw.get("quantization_config") or raw.get("compression_config") or nested


def with_quantization_file(folder: Path, raw: Json) -> Json:
    """Older versions of some quantisers write their settings only in a file beside config.json."""
    for file, method in QUANTIZATION_FILES.items():
        if not _settings(raw) and (folder / file).exists():
            return raw | {"quantization_config": {"quant_method": method} | read_json(folder / file)}
    return raw


def read_quantization(name: str, raw: Json) -> Quantization | None:
    """None if the weights are not quantised."""
    found = _settings(raw)
    if not found:
        return None
    try:
        method = (found.get("quant_method") or "").lower()
        if method.startswith("modelopt") or (not method and "quant_algo" in found):  # its versions differ in this
            method = "modelopt"
        if method not in READERS:
            raise ValueError(f"with {method or 'no quant_method'}")
        quantization = READERS[method](found)
        return quantization and replace(quantization, method=method)
    except ValueError as how:
        raise ConfigError(f"{name} is quantised {how}; {SUPPORTED_FORMATS}.") from None
    except (AttributeError, TypeError, re.error):
        raise ConfigError(f"{name} has a quantization_config of an unknown form; {SUPPORTED_FORMATS}.") from None


def _read_fp8(found: Json) -> Quantization:
    if found.get("fmt", "e4m3") != "e4m3":
        raise ValueError(f"to {found['fmt']}")
    return Quantization("fp8", _block(found.get("weight_block_size")))


def _read_compressed_tensors(found: Json) -> Quantization | None:
    if found.get("transform_config") or (found.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("with transforms or packed sparsity")
    groups = [group for group in (found.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        return None  # some quantise only the KV cache
    formats = [_compressed_format(group["weights"], group.get("format") or found.get("format")) for group in groups]
    blocks = {_block(group["weights"].get("block_structure")) for group in groups} - {None}
    if len(blocks) > 1:
        raise ValueError("in blocks of several sizes")
    block, four_bit = next(iter(blocks), None), {name: size for name, size in formats if name != "fp8"}
    if len(four_bit) > 1:
        raise ValueError(f"to both {' and '.join(four_bit)}")
    if not four_bit:
        return Quantization("fp8", block)
    name, size = four_bit.popitem()
    rules = [
        (_compressed_layers(group.get("targets") or ["Linear"]), 8 if kind == "fp8" else 4)
        for group, (kind, _) in zip(groups, formats, strict=True)
    ]
    rules.sort(key=lambda rule: rule[0] == EVERY_LAYER)  # a layer's name goes before its class
    return Quantization(name, block, size, ((_compressed_layers(found.get("ignore") or []), 0), *rules))


def _compressed_layers(entries: list[str]) -> str:
    """Each entry is a class, a layer's name, or a regular expression for the start of names."""
    if "Linear" in entries:
        return EVERY_LAYER
    return _any_of(each[3:] + ".*" if each.startswith("re:") else re.escape(each) for each in entries)


def _compressed_format(scheme: Json, layout: str | None) -> tuple[str, int]:
    """Our name for a scheme of compressed-tensors, and its group size."""
    kind, strategy = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}", scheme.get("strategy")
    size = scheme.get("group_size")
    if kind == "float8" and strategy in (None, "tensor", "channel", "block"):
        name = "fp8"
    elif kind == "int4" and strategy in ("group", "channel"):
        name = "w4a16"
    elif kind == "float4" and strategy == ("tensor_group" if size == 16 else "group") and size in FLOAT4_FORMATS:
        name = FLOAT4_FORMATS[size]
    else:
        raise ValueError(f"to {kind} by {strategy or 'tensor'}" + (f" of {size}" if size else ""))
    if name != "w4a16" and not scheme.get("symmetric", True):
        raise ValueError(f"to {kind} with zero points")
    if name != "fp8" and layout and not layout.endswith(("pack-quantized", "mixed-precision")):
        raise ValueError(f"to {kind} in the format {layout}")
    return name, 0 if name == "fp8" else _group_size(size)


def _read_awq(found: Json) -> Quantization:
    _check_bits("AWQ", found.get("bits", found.get("w_bit", 4)))
    if (layout := (found.get("version") or found.get("format") or "gemm").lower()) != "gemm":
        raise ValueError(f"with AWQ in the layout {layout}, not gemm")
    if not found.get("zero_point", True):
        raise ValueError("with AWQ without zero points")
    size = found.get("group_size", found.get("q_group_size", 128))
    return Quantization("awq", None, _group_size(size), _all_converted_but(found))


def _read_mxfp4(found: Json) -> Quantization:
    return Quantization("mxfp4", None, 32, _all_converted_but(found))


def _all_converted_but(found: Json) -> tuple[tuple[str, int], ...]:
    """Each entry of the list names a module anywhere in a layer's path."""
    modules = [each.strip(".") for each in found.get("modules_to_not_convert") or ()]
    return (_modules([*modules, *(f"*.{each}" for each in modules)]), 0), (EVERY_LAYER, 4)


def _modules(names: Iterable[str]) -> str:
    """A regular expression for these modules and the layers inside them. In a name, * stands for any text."""
    names = sorted({EXPERT.sub(".experts.0.", name) for name in names})
    return _any_of(re.escape(name).replace(r"\*", ".*") + r"(\..*)?" for name in names)


def _read_gptq(found: Json) -> Quantization:
    exceptions = found.get("dynamic") or {}  # GPTQModel's, by regular expression; "-:" leaves layers out
    for settings in (found, *filter(None, exceptions.values())):
        _check_bits("GPTQ", settings.get("bits", 4))
    layout = "marlin" if found.get("is_marlin_format") else found.get("checkpoint_format") or found.get("format")
    if (layout := (layout or "gptq").lower()) not in ("gptq", "gptq_v2"):
        raise ValueError(f"with GPTQ in the layout {layout}")
    if (word := found.get("pack_dtype", "int32")) != "int32":
        raise ValueError(f"with GPTQ in words of {word}")
    if extra := next((key for key in ("adapter", "rotation") if found.get(key)), None):
        raise ValueError(f"with GPTQ and its {extra}")
    ignored = _any_of(each[2:] + ".*" for each in exceptions if each.startswith("-:"))
    return Quantization(layout, None, _group_size(found.get("group_size", 128)), ((ignored, 0), (EVERY_LAYER, 4)))


def _read_modelopt(found: Json) -> Quantization | None:
    found = found.get("quantization") or found  # the first is the form of hf_quant_config.json
    algorithm = found.get("quant_algo")
    if not algorithm and not found.get("config_groups"):
        return None  # it quantises only the KV cache
    layers = found.get("quantized_layers") if algorithm == "MIXED_PRECISION" else None
    by_layer: Json = {name: each.get("quant_algo") for name, each in layers.items()} if layers else {"*": algorithm}
    if lacking := set(by_layer.values()) - set(MODELOPT_BITS):
        raise ValueError(f"with ModelOpt's {' and '.join(sorted(each or 'unnamed scheme' for each in lacking))}")
    with_bits = {bits: [name for name, each in by_layer.items() if MODELOPT_BITS[each] == bits] for bits in (8, 4)}
    if not with_bits[4]:
        return Quantization("fp8")
    ignored = found.get("exclude_modules") or found.get("ignore") or []
    rules = tuple((_modules(names), bits) for bits, names in ({0: ignored} | with_bits).items())
    return Quantization("nvfp4", None, _group_size(found.get("group_size") or 16), rules)


def _check_bits(method: str, bits: object) -> None:
    if bits != 4:
        raise ValueError(f"with {method} to {bits!r} bits")


def _group_size(size: object) -> int:
    if size in (None, -1):
        return 0
    if type(size) is not int or size <= 0 or size % MIN_GROUP_SIZE:
        raise ValueError(f"in groups of {size!r}, which is not an integer and a multiple of {MIN_GROUP_SIZE}")
    return size


def _any_of(patterns: Iterable[str]) -> str:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns)).pattern


def _block(sizes: object) -> tuple[int, int] | None:
    if sizes is None:
        return None
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)):
        raise ValueError(f"in blocks of {sizes!r}")
    return sizes[0], sizes[1]


# By quant_method. A reader refuses a config with a ValueError that ends the sentence "The model is quantised ...".
READERS: dict[str, Callable[[Json], Quantization | None]] = {
    "fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "mxfp4": _read_mxfp4,
    "modelopt": _read_modelopt,
}
