"""Parsers for the values of settings.

Each takes a Python value, or the text for it from a command line, and returns the checked value. Its ValueError says
what it expected, in words that follow "must be".
"""

import contextlib
import json
import numbers
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from vattn.kvmem.sizes import parse_size
from vattn.workers.spec.vision import DEFAULT_MAX_IMAGES

Parser = Callable[[Any], Any]


def number(kind: type, low: float, high: float = float("inf"), low_allowed: bool = True) -> Parser:
    def parse(value: Any) -> Any:
        exact = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
        try:
            parsed = kind(value) if exact or isinstance(value, str) else None
        except (ValueError, OverflowError):
            parsed = None
        if parsed is None or not (low <= parsed <= high and (low_allowed or parsed > low)):
            bounds = f"{'of at least' if low_allowed else 'above'} {low}" + (f", up to {high}" if high < 1e300 else "")
            raise ValueError(f"{'a whole number' if kind is int else 'a number'} {bounds}")
        return parsed

    return parse


count = number(int, 1)
seconds = number(float, 0, 1e6, low_allowed=False)


def choice(*choices: str, **aliases: str) -> Parser:
    def parse(value: Any) -> str:
        name = str(value).removeprefix("torch.")
        if name not in (*choices, *aliases):
            raise ValueError(f"one of {', '.join(choices)}")
        return aliases.get(name, name)

    return parse


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError("text or a path")
    return os.fsdecode(value)


def text_or_nothing(value: Any) -> str | None:
    return None if value == "" else text(value)


def switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return str(value).lower() in ("true", "1")


def size(value: Any) -> int:
    try:
        return int(count(parse_size(value)))
    except ValueError:
        raise ValueError("a positive size in bytes, or with a unit, such as 512MiB or 20GB") from None


def size_in_gib(value: Any) -> int:
    """As in vLLM, a bare number counts GiB. A number that is too large for that counts bytes."""
    bare = re.fullmatch(r"\d{1,5}(\.\d+)?", str(value))
    return size(f"{value}GiB" if bare else value)


def token_count(value: Any, low: int = 1) -> int:
    """As in vLLM, the suffixes k and m are powers of 1,000, and K and M are powers of 1,024."""
    if short := re.fullmatch(r"(\d{1,9}\.\d{1,9}(?=[km])|\d{1,9})([kKmM])", str(value)):
        value = int(Decimal(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]])
    try:
        return int(number(int, low)(value))
    except ValueError as expected:
        raise ValueError(f"{expected}, such as 4096, 32k (32,000) or 32K (32,768)") from None


def context_length(value: Any) -> int | None:
    """vLLM's auto and -1 ask for the longest context that fits, which is what None means here."""
    if str(value).lower() in ("auto", "-1"):
        return None
    try:
        return token_count(value, low=2)
    except ValueError as expected:
        raise ValueError(f"auto or {expected}") from None


def logprob_count(value: Any) -> int:
    """As in vLLM, -1 allows the whole vocabulary."""
    parsed = int(number(int, -1)(value))
    return 2**31 - 1 if parsed == -1 else parsed


def device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value)):
        raise ValueError("auto, cpu, cuda or cuda:N")
    return str(value)


def text_list(value: Any) -> tuple[str, ...]:
    """A list, its JSON, or a single item."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value) if value.lstrip().startswith("[") else [value]
    if not isinstance(value, list | tuple) or not all(each and isinstance(each, str) for each in value):
        raise ValueError('a JSON list of texts, such as ["a", "b"]')
    return tuple(value)


def lora_modules(value: Any) -> tuple[str, ...]:
    """Each as NAME=PATH, or as vLLM's object with a name and a path. The result has them in the first form."""
    modules = []
    with contextlib.suppress(ValueError):
        for each in (
            value if isinstance(value, list | tuple) else [value] if isinstance(value, dict) else text_list(value)
        ):
            if not isinstance(each, str) or each.lstrip().startswith("{"):
                fields = json_object(each)
                modules.append((text(fields.get("name")), text(fields.get("path"))))
            else:
                name, path = map(text, each.split("=", 1))
                modules.append((name, path))
        if len(dict(modules)) == len(modules) and not any("=" in name for name, _ in modules):
            return tuple(map("=".join, modules))
    raise ValueError('adapters with different names, each as NAME=PATH or as {"name": ..., "path": ...}')


def weight_transfer(value: Any) -> dict[str, str] | None:
    """As in vLLM, an empty object asks for NCCL, and the text None for no transfer."""
    if str(value).lower() in ("none", "null"):
        return None
    with contextlib.suppress(ValueError):
        if (given := {"backend": "nccl"} | json_object(value)) in ({"backend": "nccl"}, {"backend": "ipc"}):
            return given
    raise ValueError('{"backend": "nccl"} or {"backend": "ipc"}, which are the backends that vattn has')


def url_path(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(/[^\s?#]*)?", value):
        raise ValueError("a path that begins with a slash, such as /llm")
    return value.rstrip("/")


def json_object_or_off(value: Any) -> dict[str, Any] | None:
    """As in vLLM, the text None turns the feature off. So does an empty object."""
    return None if str(value).lower() in ("none", "null", "") else json_object(value) or None


def json_object(value: Any) -> dict[str, Any]:
    """Returns a copy, so the caller cannot change the setting later."""
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError('a JSON object, such as {"name": 1}')
    return parsed


def media_limits(value: Any) -> dict[str, int]:
    """vLLM's counts for each kind of media. One may be an object that holds its count beside hints for profiling."""
    try:
        given = json_object(value)
        counts = {
            kind: each.get("count", DEFAULT_MAX_IMAGES) if isinstance(each, dict) else each
            for kind, each in given.items()
        }
        return {choice("image", "video", "audio")(kind): number(int, 0)(each) for kind, each in counts.items()}
    except ValueError:
        raise ValueError('a JSON object of counts, such as {"image": 4, "video": 0}') from None
