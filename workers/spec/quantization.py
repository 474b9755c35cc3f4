"""Reads the quantization_config of a model's config.json.

It says only how large a block of weights shares a scale. Which matrices are FP8, and whether they have a scale for
each tensor, channel or block, is read off the tensors themselves.
"""

from dataclasses import dataclass
from typing import Any

from vattn.workers.spec.errors import ConfigError

CAN_RUN = (
    "vattn runs bfloat16, float16 and float32 weights, and FP8 (e4m3) ones with a scale for each tensor, channel or "
    "block, whose quant_method is fp8 or compressed-tensors"
)


@dataclass(frozen=True)
class Fp8Format:
    block: tuple[int, int] | None = None  # outputs, inputs


def read_quantization(name: str, raw: dict[str, Any]) -> Fp8Format | None:
    """None if the weights are not quantised."""
    found = raw.get("quantization_config") or raw.get("compression_config")
    if not found:
        return None
    try:
        return _format(found)
    except ValueError as how:
        raise ConfigError(f"{name} is quantised {how}; {CAN_RUN}.") from None
    except (AttributeError, TypeError):
        raise ConfigError(f"{name} has a quantization_config of an unknown form; {CAN_RUN}.") from None


def _format(found: dict[str, Any]) -> Fp8Format | None:
    method = found.get("quant_method")
    if method == "fp8":
        if found.get("fmt", "e4m3") != "e4m3":
            raise ValueError(f"to {found['fmt']}")
        return Fp8Format(_block(found.get("weight_block_size")))
    if method != "compressed-tensors":
        raise ValueError(f"with {method or 'no quant_method'}")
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
    return Fp8Format(*blocks) if schemes else None  # some quantise only the KV cache


def _block(sizes: Any) -> tuple[int, int] | None:
    if sizes is None:
        return None
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)):
        raise ValueError(f"in blocks of {sizes!r}")
    return sizes[0], sizes[1]
