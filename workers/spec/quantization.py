"""Reads the quantization_config of a model's config.json.

Only the format and the size of its blocks are taken from there. The tensors themselves show which matrices are
quantised, and whether they have a scale for each tensor, channel or block.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import Json

SUPPORTED_FORMATS = (
    "vattn runs bfloat16, float16 and float32 weights, and FP8 (e4m3) ones with a scale for each tensor, channel or "
    "block, whose quant_method is fp8 or compressed-tensors"
)


@dataclass(frozen=True)
class Quantization:
    format: str  # which tells the method in workers/layers/quant that the checkpoint is for it
    block: tuple[int, int] | None = None  # the outputs and the inputs that share a scale


def read_quantization(name: str, raw: Json) -> Quantization | None:
    """None if the weights are not quantised."""
    found = raw.get("quantization_config") or raw.get("compression_config")
    if not found:
        return None
    try:
        method = found.get("quant_method")
        if method not in READERS:
            raise ValueError(f"with {method or 'no quant_method'}")
        return READERS[method](found)
    except ValueError as how:
        raise ConfigError(f"{name} is quantised {how}; {SUPPORTED_FORMATS}.") from None
    except (AttributeError, TypeError):
        raise ConfigError(f"{name} has a quantization_config of an unknown form; {SUPPORTED_FORMATS}.") from None


def _read_fp8(found: Json) -> Quantization:
    if found.get("fmt", "e4m3") != "e4m3":
        raise ValueError(f"to {found['fmt']}")
    return Quantization("fp8", _block(found.get("weight_block_size")))


def _read_compressed_tensors(found: Json) -> Quantization | None:
    if found.get("transform_config") or (found.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("with transforms or packed sparsity")
    schemes = [group["weights"] for group in (found.get("config_groups") or {}).values() if group.get("weights")]
    for scheme in schemes:
        kind, strategy = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}", scheme.get("strategy")
        if kind != "float8" or strategy not in (None, "tensor", "channel", "block"):
            raise ValueError(f"to {kind} by {strategy or 'tensor'}")
        if not scheme.get("symmetric", True):
            raise ValueError("with zero points")
    blocks = {_block(scheme.get("block_structure")) for scheme in schemes} - {None}
    if len(blocks) > 1:
        raise ValueError("in blocks of several sizes")
    return Quantization("fp8", *blocks) if schemes else None  # some quantise only the KV cache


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
}
