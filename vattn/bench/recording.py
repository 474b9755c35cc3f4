"""Prints measurements as they are made, saves them, and draws them at the end."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from vattn.bench import plots, results
from vattn.runtime.errors import ConfigError
from vattn.workers.spec.files import read_text

log = logging.getLogger(__name__)


@contextlib.contextmanager
def recording(output: Path | None, label: str) -> Iterator[results.Record]:
    """Yields a function that prints a line and appends it to `output`. At the end, the whole file is drawn as a PNG."""
    if output and output.suffix.lower() not in (".jsonl", ".json"):
        raise ConfigError(f"--output takes JSON Lines, so name it {output.stem}.jsonl. The plot goes beside it.")
    if output:
        _prepare_for_appending(output)
    recorded = False

    def record(line: results.Line) -> None:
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
    finally:  # If a run fails, the runs before it are still drawn.
        if output and recorded:
            try:
                plots.draw(results.read(output), output.with_suffix(".png"))
            except ConfigError as error:
                log.warning("The figures are in %s, but were not drawn. %s", output, error)


def _prepare_for_appending(path: Path) -> None:
    """Check, before anything is measured, that the file is writable and is not, say, a trace named by mistake."""
    _append(path, "")
    data = path.read_bytes()
    if not json.detect_encoding(data).startswith("utf-8"):
        raise ConfigError(f"--output adds lines in UTF-8, which {path} is not in. Name another file.")
    if read_text(path).strip() and not re.search(rb'"(kind|workload)"\s*:', data):
        raise ConfigError(f"--output would add to {path}, which holds something other than measurements.")
    if data[-1:] not in b"\n":
        _append(path, "\n")


def _append(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
