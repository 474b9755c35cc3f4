"""Workloads: lists of requests that are all submitted at once. NOTICE credits the traces that give their lengths."""

import csv
import json
import random
from pathlib import Path

from vattn.bench.traces import BLOCK_TOKENS, Row
from vattn.runtime.errors import ConfigError
from vattn.workers.spec.files import read_text

Workload = list[tuple[list[int], int]]  # each request's prompt token ids and output length
ToolResults = list[list[list[int]]]  # token ids, for each turn after the first and then for each conversation

NAMES = ("single", "few", "mixed", "prefill", "agent", "decode", "chat", "summarize", "long", "shared_prefix")
AGENT_CONVERSATIONS, AGENT_TURNS, TOOL_RESULT_TOKENS = 24, 6, 300
AGENT_SYSTEM_TOKENS, AGENT_OUTPUT_TOKENS = 4096, 96


def _with_shared_prefix(shared: int, own: int, output: int) -> Row:
    return Row(shared + own, output, blocks=tuple(range(shared // BLOCK_TOKENS)))


_SYNTHETIC = {
    "single": [Row(128, 512)],
    "few": [Row(512, 384)] * 24,
    "prefill": [Row(16384, 8)] * 4,
    "agent": [_with_shared_prefix(AGENT_SYSTEM_TOKENS, TOOL_RESULT_TOKENS, AGENT_OUTPUT_TOKENS)] * AGENT_CONVERSATIONS,
    "decode": [Row(256, 1024)] * 256,
    "shared_prefix": [_with_shared_prefix(16384, 128, 256)] * 128,
}


def checked_name(name: str) -> str:
    if name not in NAMES:
        raise ConfigError(f"There is no workload {name!r}; there are {', '.join(NAMES)}.")
    return name


def rows(name: str) -> list[Row]:
    """The lengths of a built-in workload's requests. For `agent`, these are the first turn's."""
    if checked_name(name) in _SYNTHETIC:
        return list(_SYNTHETIC[name])
    if name == "mixed":
        return rows("chat")[:150]
    table = csv.reader(Path(__file__).with_name("lengths.csv").read_text().splitlines())
    return [Row(int(prompt), int(output)) for workload, prompt, output in table if workload == name]


def built_in(name: str, vocab_size: int) -> Workload:
    """A built-in workload. Its prompts are random token ids, which are the same in every run."""
    rng, lengths, ids = random.Random(name), rows(name), _prompt_ids(vocab_size)
    prefix = rng.choices(ids, k=BLOCK_TOKENS * len(lengths[0].blocks))
    return [(prefix + rng.choices(ids, k=row.prompt - len(prefix)), row.output) for row in lengths]


def tool_results(name: str, vocab_size: int) -> ToolResults:
    """The tokens that each later turn adds after the model's last output. Only `agent` has more than one turn."""
    rng, ids = random.Random(0), _prompt_ids(vocab_size)
    later_turns = AGENT_TURNS - 1 if name == "agent" else 0
    return [[rng.choices(ids, k=TOOL_RESULT_TOKENS) for _ in range(AGENT_CONVERSATIONS)] for _ in range(later_turns)]


def warm_ups(vocab_size: int, max_model_len: int) -> list[Workload]:
    """Workloads that run the kernels once before anything is timed: many requests beside a long one, then one alone.

    They are shortened if the model's context or vocabulary is too small for them.
    """

    def fitted(prompt: list[int], output: int) -> tuple[list[int], int]:
        output = min(output, max_model_len // 2)
        return [token % vocab_size for token in prompt[: max_model_len - output]], output

    many = [fitted([index + 5] * 600, 16) for index in range(32)]
    return [[*many, fitted(list(range(1000, 10_000)), 4)], [fitted([7] * 100, 8)]]


def _prompt_ids(vocab_size: int) -> range:
    """All models with a large vocabulary get the same prompts. The lowest and the highest ids are often special."""
    return range(1000, 100_000) if vocab_size >= 100_000 else range(vocab_size)


def read(path: Path) -> Workload:
    """Read a workload from JSON Lines, with one {"prompt_token_ids": [...], "max_tokens": N} on each line."""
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
