"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from vattn.workers.errors import ConfigError

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
INDEX = "model.safetensors.index.json"


def locate(model: str, revision: str | None, patterns: list[str]) -> Path:
    """The model's folder. For a name on the Hub, the files at its top that match `patterns` are fetched."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise ConfigError(f"{model} is a file; give the folder that holds config.json, or a name on the Hub.")
    from huggingface_hub import snapshot_download

    try:
        skipped = ["*/*", "consolidated*"]  # other formats of the same weights
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=skipped))
    except Exception as error:  # the Hub's client raises its own errors and its HTTP library's
        reason = " ".join(str(error).split())
        raise ConfigError(f"{model!r} is not a folder, and the Hugging Face Hub did not give it: {reason}") from error


def read_text(path: Path) -> str:
    """A file in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ends."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not valid {error.encoding} at byte {error.start}; save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return data


def weight_files(model: str, revision: str | None) -> list[Path]:
    folder = locate(model, revision, [INDEX, "*.safetensors"])
    if (folder / INDEX).exists():
        files = [folder / name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]
    else:
        files = sorted(folder.glob("*.safetensors"))
    if missing := [file.name for file in files if not file.exists()]:
        raise ConfigError(f"{model} lacks weights that its index names: {', '.join(missing)}.")
    if not files:
        raise ConfigError(
            f"{model} has no weights in *.safetensors files (pickled .bin and .pt files are never loaded). "
            "To run with random weights, use --load-format dummy."
        )
    return files
