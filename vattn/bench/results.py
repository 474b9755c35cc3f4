"""Measurements as JSON Lines: written as they are made, and read back to be drawn."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vattn.runtime.errors import ConfigError
from vattn.workers.spec.files import read_text

log = logging.getLogger(__name__)

Line = dict[str, Any]  # "kind" says which chart it belongs to, and "label" whose result it is
Record = Callable[[Line], None]


@contextlib.contextmanager
def recording(output: Path | None, label: str) -> Iterator[Record]:
    """Each line is printed, and added to `output`. At the end, all that is in that file is drawn beside it."""
    if output and output.suffix.lower() not in (".jsonl", ".json"):
        raise ConfigError(f"--output takes JSON Lines, so name it {output.stem}.jsonl. The plot goes beside it.")
    if output:
        _prepare(output)
    recorded = False

    def record(line: Line) -> None:
        nonlocal recorded
        text = json.dumps(line | {"label": label}, allow_nan=False)
        try:
            if output:
                _append(output, text + "\n")
                recorded = True
        finally:
            print(text, flush=True)

    try:
        yield record
    finally:  # a later run's failure takes nothing from those before it
        if output and recorded:
            from vattn.bench.plots import draw

            try:
                draw(read(output), output.with_suffix(".png"))
            except ConfigError as error:
                log.warning("The figures are in %s, but were not drawn. %s", output, error)


def hardware(device: str) -> str:
    import torch

    return f"CPU, {torch.get_num_threads()} threads" if device == "cpu" else torch.cuda.get_device_name(device)


def _prepare(path: Path) -> None:
    """Before anything is measured: see that lines can be added, and spoil nothing, such as a trace named by mistake."""
    _append(path, "")
    data = path.read_bytes()
    if not json.detect_encoding(data).startswith("utf-8"):
        raise ConfigError(f"--output adds lines in UTF-8, which {path} is not in. Name another file.")
    if read_text(path).strip() and not re.search(rb'"(kind|workload)"\s*:', data):
        raise ConfigError(f"--output would add to {path}, which holds something else than measurements.")
    if data[-1:] not in b"\n":
        _append(path, "\n")


def _append(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error


def labelled(argument: str) -> tuple[str, Path]:
    """Of LABEL=FILE, or of FILE."""
    label, _, name = ("", "", argument) if os.path.exists(argument) or "=" not in argument else argument.partition("=")
    return label, Path(os.path.expanduser(name))


def read(path: Path, label: str | None = None) -> list[Line]:
    """The file may be a program's whole output: what is not a measurement is passed over."""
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
