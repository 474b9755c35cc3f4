"""Measurements as JSON Lines, and how saved ones are read."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vattn.runtime.errors import ConfigError
from vattn.workers.spec.files import read_text

Line = dict[str, Any]  # One measurement. Its "kind" names the chart that draws it, and its "label" what was measured.
Record = Callable[[Line], None]


def hardware(device: str) -> str:
    """The device's name, for a measurement's line."""
    import torch

    return f"CPU, {torch.get_num_threads()} threads" if device == "cpu" else torch.cuda.get_device_name(device)


def split_label(argument: str) -> tuple[str, Path]:
    """The label and the path of a LABEL=FILE argument. The label of a plain FILE is empty."""
    label, _, name = ("", "", argument) if os.path.exists(argument) or "=" not in argument else argument.partition("=")
    return label, Path(os.path.expanduser(name))


def read(path: Path, label: str | None = None) -> list[Line]:
    """The measurements in a file. Other lines are skipped, so the file may be a program's whole output."""
    lines = []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if not re.match(r'\{\s*"', text := text.removeprefix("\ufeff").strip()):
            continue
        try:
            line = json.loads(text)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {number}, is not valid JSON: {error.msg}.") from None
        if "kind" in line or "workload" in line:
            lines.append({"kind": "workload"} | line | {"label": label or line.get("label") or path.stem})
    if not lines:
        raise ConfigError(f"{path} holds no measurements. Each is a JSON object on a line of its own.")
    return lines
