"""Workloads: lists of (prompt token ids, output length), all submitted at once. NOTICE credits the traces."""

import csv
import json
import random
from pathlib import Path

from vattn.runtime.errors import ConfigError
from vattn.workers.models.files import read_text

Workload = list[tuple[list[int], int]]
NAMES = ("single", "decode", "chat", "summarize", "long", "shared_prefix")


def checked_name(name: str) -> str:
    if name not in NAMES:
        raise ConfigError(f"There is no workload {name!r}; there are {', '.join(NAMES)}.")
    return name


def built_in(name: str, vocab_size: int) -> Workload:
    """The prompts are random, and the same at every run."""
    rng = random.Random(checked_name(name))
    ids = range(1000, 100_000) if vocab_size >= 100_000 else range(vocab_size)
    prefix = rng.choices(ids, k=16384) if name == "shared_prefix" else []
    lengths = {"single": [(128, 512)], "decode": [(256, 1024)] * 256, "shared_prefix": [(128, 256)] * 128}.get(name)
    if lengths is None:
        rows = csv.reader(Path(__file__).with_name("lengths.csv").read_text().splitlines())
        lengths = [(int(prompt), int(output)) for workload, prompt, output in rows if workload == name]
    return [(prefix + rng.choices(ids, k=prompt), output) for prompt, output in lengths]


def read(path: Path) -> Workload:
    """From JSON Lines: {"prompt_token_ids": [...], "max_tokens": N}."""
    workload = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {number}, is not valid JSON: {error.msg}.") from None
        prompt, count = (row.get("prompt_token_ids"), row.get("max_tokens")) if isinstance(row, dict) else (None, None)
        if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
            raise ConfigError(f"{path}, line {number}, needs prompt_token_ids, a list of one or more whole numbers.")
        if type(count) is not int or count < 1:
            raise ConfigError(f"{path}, line {number}, needs max_tokens, a whole number of 1 or more.")
        workload.append((prompt, count))
    if not workload:
        raise ConfigError(f"{path} holds no requests.")
    return workload
