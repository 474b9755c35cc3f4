"""Keeps a parsed model config in the cache folder, since importing transformers to parse it takes seconds."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vattn.csrc import cache_dir, keep


def remembered(inputs: object, parse: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `parse` returns, in JSON's types. It may depend only on `inputs`, transformers and this folder."""
    digest = hashlib.sha256(json.dumps([inputs, version("transformers")]).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    path = cache_dir() / f"config-{digest.hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    text = json.dumps(parse(), default=sorted)
    keep(path, text.encode())
    return dict(json.loads(text))
