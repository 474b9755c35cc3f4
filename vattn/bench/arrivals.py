"""Which requests a load test sends, and when."""

import asyncio
import random
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vattn.bench.traces import BLOCK_TOKENS, Row
from vattn.runtime.errors import ConfigError


class Arrival(NamedTuple):
    time: float  # seconds after the start of the run
    row: Row
    repetition: int  # A short trace is repeated. This is 0 in the first pass through it.


def schedule(rows: Sequence[Row], rate: float | None, duration: float, poisson: bool) -> list[Arrival]:
    """The arrivals of the trace's first rows, at `rate` a second for `duration` seconds. Every server gets the same.

    The trace's times are scaled to the rate. If it has no times, or `poisson` is set, the gaps are random instead.
    With no rate, the trace's times are used as they are.
    """
    if rate is None:
        return [Arrival(row.time, row, 0) for row in rows if row.time is not None and row.time < duration]
    count = max(round(rate * duration), 1)
    # Each is a (repetition, row index). There is one more than is sent, and its time marks the end of the run.
    positions = [divmod(index, len(rows)) for index in range(count + 1)]
    if poisson or not rows[-1].time:
        rng = random.Random(0)
        times = [0.0, *np.cumsum([rng.expovariate(1) for _ in range(count)]).tolist()]
    else:
        times = [repetition * trace_seconds(rows) + (rows[index].time or 0) for repetition, index in positions]
    scale = count / rate / times[-1] if times[-1] else 0
    sent = zip(times, positions[:-1], strict=False)
    return [Arrival(time * scale, rows[index], repetition) for time, (repetition, index) in sent]


async def sleep_until(due: float) -> float:
    """Wait for a time of `perf_counter`, and return how late it is then."""
    while (early := due - time.perf_counter()) > 0:
        await asyncio.sleep(early)
    return -early


def trace_seconds(rows: Sequence[Row]) -> float:
    """How long a trace lasts, counting one mean gap after its last row. It is 0 if the trace has no times."""
    return rows[-1].time * len(rows) / (len(rows) - 1) if rows[-1].time else 0


def rows_that_fit(rows: Sequence[Row], max_model_len: int | None) -> list[Row]:
    """The rows that fit the server's context, with their times shifted so that the first is at 0."""
    kept = [row for row in rows if not max_model_len or row.prompt + row.output <= max_model_len]
    if not kept:
        raise ConfigError(f"Every request is longer than the server's context of {max_model_len} tokens.")
    start = kept[0].time
    return [row._replace(time=(row.time or 0) - start) for row in kept] if start else kept


class Prompts:
    """Makes prompts of random token ids.

    Each instance makes different ones, so a run never finds an earlier run's prompts in the server's prefix cache.
    """

    def __init__(self, vocab_size: int) -> None:
        self._ids = vocab_size // 32, vocab_size  # The lowest ids are often special tokens.
        self._salt, self._rng = secrets.randbits(64), np.random.default_rng()

    def random(self, length: int) -> list[int]:
        token_ids: list[int] = self._rng.integers(*self._ids, length).tolist()
        return token_ids

    def make(self, arrival: Arrival) -> list[int]:
        row, seed = arrival.row, (self._salt, arrival.repetition)
        block_rngs = [np.random.default_rng([*seed, block % 2**64]) for block in row.blocks]
        parts = [rng.integers(*self._ids, BLOCK_TOKENS) for rng in block_rngs]
        parts.append(self._rng.integers(*self._ids, max(row.prompt - BLOCK_TOKENS * len(parts), 0)))
        prompt: list[int] = np.concatenate(parts)[: row.prompt].tolist()
        return prompt
