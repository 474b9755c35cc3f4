"""Applies a checkpoint's scales for an FP8 KV cache by changing the weights, so that no kernel needs to know them."""

import math
import re

from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.model_shape import ModelShape

CACHE_SCALE = re.compile(r"(?P<layer>.*\.self_attn)\.(?P<of>k|v|kv)_(scale|proj\.(output|k|v)_scale)")


def cache_scale_factors(checkpoint: Checkpoint, model: ModelShape) -> dict[str, float]:
    """What to multiply tensors by, by their names.

    A checkpoint may say by how much to divide a layer's K and V, so that they suit FP8's range. Dividing the weights
    that produce K and V does that, and multiplying those of Q and of the output projection undoes it. Only the range
    matters to a floating-point number, so each scale is rounded up to a power of two, which makes all this exact.
    """
    factors: dict[str, float] = {}
    if model.runs_on_transformers or not FAMILIES[model.architecture].folds_cache_scales:
        return factors
    for name in checkpoint:
        found = CACHE_SCALE.fullmatch(name)
        if not found or not 0 < (scale := checkpoint.read_scales(name).max().item()) < math.inf:
            continue
        layer, factor = found["layer"], 2.0 ** math.ceil(math.log2(scale))
        if "v" in found["of"]:
            factors |= {f"{layer}.v_proj.{kind}": 1 / factor for kind in ("weight", "bias")}
            factors[f"{layer}.o_proj.weight"] = factor
        if "k" in found["of"]:
            last = "norm" if f"{layer}.k_norm.weight" in checkpoint else "proj"  # a norm would cancel an earlier factor
            for kind in ("weight", "bias"):
                factors |= {f"{layer}.q_{last}.{kind}": factor, f"{layer}.k_{last}.{kind}": 1 / factor}
    return factors
