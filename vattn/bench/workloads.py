"""Workloads: lists of (prompt token ids, output length), all submitted at once. NOTICE credits the traces."""

import csv
import json
import random
from pathlib import Path

from vattn.bench.traces import BLOCK, Row
from vattn.runtime.errors import ConfigError
from vattn.workers.spec.files import read_text

Workload = list[tuple[list[int], int]]
NAMES = ("single", "decode", "chat", "summarize", "long", "shared_prefix")


def checked_name(name: str) -> str:
    if name not in NAMES:
        raise ConfigError(f"There is no workload {name!r}; there are {', '.join(NAMES)}.")
    return name


def rows(name: str) -> list[Row]:
    """A built-in workload's lengths."""
    shared = Row(16384 + 128, 256, blocks=tuple(range(16384 // BLOCK)))
    made_up = {"single": [Row(128, 512)], "decode": [Row(256, 1024)] * 256, "shared_prefix": [shared] * 128}
    table = csv.reader(Path(__file__).with_name("lengths.csv").read_text().splitlines())
    return made_up.get(checked_name(name)) or [Row(int(p), int(o)) for workload, p, o in table if workload == name]


def built_in(name: str, vocab_size: int) -> Workload:
    """The prompts are random, and the same at every run."""
    rng, lengths = random.Random(name), rows(name)
    ids = range(1000, 100_000) if vocab_size >= 100_000 else range(vocab_size)
    prefix = rng.choices(ids, k=BLOCK * len(lengths[0].blocks))
    return [(prefix + rng.choices(ids, k=row.prompt - len(prefix)), row.output) for row in lengths]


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
