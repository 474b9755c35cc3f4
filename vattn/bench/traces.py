"""Reads request traces as they are published: lengths and, optionally, arrival times and shared prompt blocks."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from vattn.runtime.errors import ConfigError
from vattn.workers.spec.files import read_text

BLOCK_TOKENS = 512  # Each of Mooncake's hash_ids names a block of this many prompt tokens.
# The names of the columns: ours, then Azure's, vAttention's and Mooncake's.
PROMPT = ("prompt_tokens", "ContextTokens", "num_prefill_tokens", "input_length")
OUTPUT = ("output_tokens", "GeneratedTokens", "num_decode_tokens", "output_length")
COLUMNS = "a column for the prompt's length ({}) and one for the output's ({})".format(
    *map(", ".join, (PROMPT, OUTPUT))
)


class Row(NamedTuple):
    """One request of a trace. Its prompt and its output are lengths in tokens."""

    prompt: int
    output: int
    time: float | None = None  # in seconds
    blocks: tuple[int, ...] = ()  # Prompts whose first block ids are equal share that prefix.


def read(path: Path) -> list[Row]:
    """Read CSV or JSON Lines. If the trace has times, the rows are sorted by them and shifted to start at 0."""
    text, rows = read_text(path).replace("\ufeff", ""), []
    for number, fields in (_json_rows if text.lstrip().startswith("{") else _csv_rows)(path, text):
        try:
            rows.append(_row({_normalized(name): value for name, value in fields.items()}))
            if (rows[-1].time is None) != (rows[0].time is None):
                raise ValueError("needs a timestamp if, and only if, the first request has one")
        except ValueError as problem:
            raise ConfigError(f"{path}, line {number}, {problem}.") from None
    if not rows:
        raise ConfigError(f"{path} holds no requests. A trace is CSV or JSON Lines, with {COLUMNS}.")
    if rows[0].time is None:
        return rows
    rows.sort(key=lambda row: row.time or 0)
    return [row._replace(time=(row.time or 0) - (rows[0].time or 0)) for row in rows]


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


_PROMPT, _OUTPUT = [*map(_normalized, PROMPT)], [*map(_normalized, OUTPUT)]


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line.strip())
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {number}, is not valid JSON: {error.msg}.") from None
        fields = fields if isinstance(fields, dict) else {}
        if "input_length" in fields and math.isfinite(time := _number(fields.get("timestamp"))):
            fields["timestamp"] = time / 1e3  # Mooncake's timestamps are in milliseconds.
        yield number, fields


def _csv_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header is the first line that names the lengths."""
    for delimiter in ",;\t|":
        reader, header = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), None
        try:
            for cells in ([cell.strip() for cell in cells] for cells in reader):
                if header is None:
                    names = set(map(_normalized, cells))
                    header = cells if names.intersection(_PROMPT) and names.intersection(_OUTPUT) else None
                elif any(cells) and cells != header:
                    if any(cells[len(header) :]):
                        raise csv.Error("has more cells than the header")
                    yield reader.line_num, dict(zip(header, cells, strict=False))
        except csv.Error as error:
            raise ConfigError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from None
        if header:
            return


def _row(fields: dict[str, Any]) -> Row:
    lengths = []
    for names in (_PROMPT, _OUTPUT):
        value = next((fields[name] for name in names if name in fields), None)
        if value is None:
            raise ValueError(f"needs {COLUMNS}")
        # 1.0 and 1.00 mean one. 1.000 is refused, because it means a thousand in some countries.
        if not re.fullmatch(r"0*[1-9]\d{0,8}([.,]00?)?", str(value)):
            raise ValueError(f"has the length {value!r}; write a whole number of 1 or more, in digits alone")
        lengths.append(int(re.split("[.,]", str(value))[0]))
    blocks = fields.get("hashids") or []
    if not isinstance(blocks, list) or not set(map(type, blocks)) <= {int}:
        raise ValueError("has hash_ids that are not a JSON list of whole numbers")
    return Row(lengths[0], lengths[1], _seconds(fields.get("timestamp")), tuple(blocks))


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _seconds(value: Any) -> float | None:
    if value in (None, ""):
        return None
    if math.isfinite(seconds := _number(value)):
        return seconds
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"has the timestamp {value!r}; write a number, or as in 2023-11-16 18:15:46.68") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
