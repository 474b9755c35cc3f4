"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vattn.workers.spec.errors import ConfigError, one_line

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"

Json = dict[str, Any]  # a JSON object, not checked yet


def locate(model: str, revision: str | None, patterns: list[str]) -> Path:
    """The model's folder. For a name on the Hub, the files at its top that match `patterns` are fetched."""
    folder = os.path.expanduser(model)
    if os.path.isdir(folder):
        return Path(folder)
    if os.path.exists(folder):
        raise ConfigError(f"{model} is a file; give the folder that holds config.json, or a name on the Hub.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ConfigError(f"There is no folder {model}.")
    try:
        return _download(model, revision, patterns)
    except Exception as error:  # the Hub's client raises its own errors and its HTTP library's
        reason = one_line(error)
        raise ConfigError(f"{model!r} is not a folder, and the Hugging Face Hub did not give it: {reason}") from error


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgress(tqdm):
        """It appears after a second, so files that are already downloaded show no progress bar."""

        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"delay": 1})

    # These are other formats of the same weights. A subfolder is read only if a pattern names one.
    skipped = ["consolidated*"] if any("/" in pattern for pattern in patterns) else ["*/*", "consolidated*"]
    return Path(
        snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=skipped, tqdm_class=DelayedProgress
        )
    )


def read_text(path: Path) -> str:
    """A file in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ends."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not valid {error.encoding} at byte {error.start}; save it as UTF-8.") from error


def read_json(path: Path) -> Json:
    try:
        data = json.loads(read_text(path), object_hook=_special_float)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return data


def read_optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _special_float(data: Json) -> Json | float:
    """JSON has no Infinity or NaN, so transformers saves them as {"__float__": "Infinity"} and the like."""
    if data.keys() == {"__float__"} and data["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(data["__float__"])
    return data


@contextlib.contextmanager
def in_plain_utf8(folder: Path, config_json: Json | None = None) -> Iterator[Path]:
    """The folder, or a copy in UTF-8 with no BOMs. transformers refuses one in JSON, and keeps one in a template.

    If `config_json` is given, the folder's config.json holds that.
    """
    texts = [path for path in folder.iterdir() if path.suffix in (".json", ".jinja") and path.is_file()]
    replaced = {path: read_text(path) for path in texts if _encoding(path) != "utf-8"}
    if config_json and config_json != read_json(folder / "config.json"):
        replaced[folder / "config.json"] = json.dumps(config_json)
    if not replaced:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in folder.iterdir():
            if path in replaced:
                Path(copy, path.name).write_text(replaced[path], encoding="utf-8")
            else:
                Path(copy, path.name).symlink_to(path.absolute())
        yield Path(copy)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def weight_files(model: str, revision: str | None) -> list[Path]:
    folder = locate(model, revision, [INDEX, "*.safetensors"])
    files = _shards(folder / INDEX) if (folder / INDEX).exists() else sorted(folder.glob("*.safetensors"))
    if (folder / SINGLE).exists() and not ((folder / INDEX).exists() and folder / SINGLE in files):
        files = [folder / SINGLE]  # as in transformers, this file wins over the shards of an earlier save
    if missing := [file.name for file in files if not file.exists()]:
        raise ConfigError(f"{model} lacks weights that its index names: {', '.join(missing)}.")
    if not files:
        raise ConfigError(
            f"{model} has no weights in *.safetensors files (pickled .bin and .pt files are never loaded). "
            "To run with random weights, use --load-format dummy."
        )
    return files


def _shards(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names or not all(isinstance(name, str) for name in names.values()):
        raise ConfigError(f"{index} needs a weight_map from weights to the names of their files.")
    if other := next((name for name in names.values() if not name.endswith(".safetensors")), None):
        raise ConfigError(f"{index} names {other}. Weights must be *.safetensors files; pickles are never loaded.")
    return [index.parent / name for name in sorted(set(names.values()))]
