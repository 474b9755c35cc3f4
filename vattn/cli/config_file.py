"""Reads the YAML file of --config."""

import re
from pathlib import Path
from typing import Any

import yaml

from vattn.runtime.errors import ConfigError
from vattn.workers.spec.files import read_text


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does. PyYAML takes it for text unless it is written 1.0e+6."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789")


def read_config_file(path: str) -> dict[str, Any]:
    """The file's values by key. Each is None, a JSON object, or text or a list of texts as a command line has them.

    Texts stay as they were written, since YAML would turn a served name of 1.10 into 1.1, and a key of 0123 into 83.
    The entries of `models` are read in the same way.
    """
    text = read_text(Path(path).expanduser())
    try:
        typed, as_written = yaml.load(text, _Loader) or {}, yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold an API key.
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(typed, dict):
        raise ConfigError(f"{path} must have a flag's name and its value on each line, as in `port: 8000`.")
    values = _as_flags(typed, as_written)
    if isinstance(entries := typed.get("models"), list):
        values["models"] = [
            _as_flags(entry, written) if isinstance(entry, dict) else written
            for entry, written in zip(entries, values["models"], strict=True)
        ]
    return values


def _as_flags(typed: dict[Any, Any], as_written: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(key): value if value is None or isinstance(value, dict) else as_written.get(key, value)
        for key, value in typed.items()
    }
