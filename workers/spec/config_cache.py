"""Keeps a parsed config.json in the cache folder, since importing transformers to parse it takes seconds."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from vattn.csrc import cache_dir, keep
from vattn.workers.spec.files import Json
from vattn.workers.spec.model_shape import DeltaShape, LatentShape, ModelShape, MoeShape
from vattn.workers.spec.quantization import Quantization


def cached_shape(raw: Json, parse: Callable[[], ModelShape]) -> ModelShape:
    """What `parse` returns. That may depend only on `raw`, the version of transformers, and the code in this folder."""
    digest = hashlib.sha256(json.dumps([raw, version("transformers")]).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    path = cache_dir() / f"config-{digest.hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return _from_json(json.loads(path.read_bytes()))
    shape = parse()
    keep(path, json.dumps(asdict(shape), default=sorted).encode())
    return shape


def _from_json(fields: Json) -> ModelShape:
    """JSON has no tuples, sets or classes, so they are put back."""
    fields |= {name: tuple(fields[name]) for name in ("ropes", "windows", "full_heads")}
    fields["latent"] = fields["latent"] and LatentShape(**fields["latent"])
    if quantization := fields["quantization"]:
        block, layers = quantization["block"], tuple(map(tuple, quantization["layers"]))
        fields["quantization"] = Quantization(**quantization | {"block": block and tuple(block), "layers": layers})
    for name, kind in ("moe", MoeShape), ("delta", DeltaShape):
        if part := fields[name]:
            fields[name] = kind(**part | {"layers": frozenset(part["layers"])})
    return ModelShape(**fields)
