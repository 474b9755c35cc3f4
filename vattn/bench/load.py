"""A load test: sends requests to a server at fixed rates, each when it is due, however far behind the server is."""

import asyncio
import contextlib
import gc
import logging
import math
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vattn.bench.arrivals import Arrival, Prompts, rows_that_fit, schedule, sleep_until, trace_seconds
from vattn.bench.completions import Completions, Stream
from vattn.bench.conversations import ConversationRun, Conversations
from vattn.bench.remote import Remote
from vattn.bench.results import Line, Record
from vattn.bench.traces import Row

log = logging.getLogger(__name__)

WARM_UP_REQUESTS = 16
# Above these limits, the client's own delays distort the latencies. The share is of one core.
MAX_CLIENT_CPU_SHARE, MAX_CLIENT_LAG_SECONDS = 0.8, 0.05
MIN_SENT_SHARE = 0.85  # Conversations that send less of their rate than this have not reached a steady state.


@dataclass(frozen=True)
class Load:
    rows: Sequence[Row]
    rates: Sequence[float | None]  # None sends at the trace's own times.
    duration: float
    poisson: bool
    vocab_size: int
    target: dict[str, float]  # upper limits on fields of a run's line
    search: int  # the number of extra runs that search for the highest rate that meets the target
    conversations: Conversations | None = None  # These are sent in place of the rows, which then only warm up.


async def run(url: str, api_key: str | None, timeout: float, model: str | None, load: Load, record: Record) -> None:
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))  # Each open request needs a socket.
    async with Remote(url, api_key, timeout) as remote:
        server = await Completions.connect(remote, model, [load.vocab_size - 1], bool(load.conversations))
        if load.conversations:
            load.conversations.check_context(server.max_model_len)
        rows = rows_that_fit(load.rows, server.max_model_len)
        if left_out := len(load.rows) - len(rows):
            log.warning("%d requests are left out, as they are longer than %d tokens.", left_out, server.max_model_len)
        warm_up = [Arrival(0, Row(min(row.prompt, 1024), min(row.output, 16)), 0) for row in rows[:WARM_UP_REQUESTS]]
        await _send(server, warm_up, Prompts(load.vocab_size))

        met: dict[float, bool] = {}  # whether each rate met the target

        async def run_at(rate: float | None) -> None:
            line: Line = {"kind": "load", "rate": rate}
            if load.conversations and rate:
                line |= await _converse(server, load.conversations, load, rate)
            else:
                arrivals = schedule(rows, rate, load.duration, load.poisson)
                seconds = min(trace_seconds(rows) or math.inf, load.duration)  # Without a rate, a trace is sent once.
                line["rate"] = rate or len(arrivals) / seconds
                line |= await _send(server, arrivals, Prompts(load.vocab_size))
            if load.target:
                met[line["rate"]] = line["meets_target"] = meets(line, load.target)
            record(line | {"model": server.model})
            _warn(line)

        for rate in load.rates:
            await run_at(rate)
        if load.target:
            for _ in range(load.search):
                await run_at(next_rate(met))
            passed, failed = bounds(met)
            record({"kind": "capacity", "highest_rate": passed, "fails_at": failed, "target": load.target})


def meets(line: Line, target: dict[str, float]) -> bool:
    return not line["failed"] and all((line[name] or 0) <= limit for name, limit in target.items())


def bounds(met: dict[float, bool]) -> tuple[float | None, float | None]:
    """The capacity lies between two rates: the highest one below any failure, and the lowest one that failed."""
    failed = min((rate for rate in met if not met[rate]), default=None)
    return max((rate for rate in met if rate < (failed or math.inf)), default=None), failed


def next_rate(met: dict[float, bool]) -> float:
    passed, failed = bounds(met)
    return ((passed or 0) + failed) / 2 if failed else 2 * max(met)


async def _send(server: Completions, arrivals: Sequence[Arrival], prompts: Prompts) -> Line:
    bodies = [server.body(prompts.make(arrival), arrival.row.output) for arrival in arrivals]
    with _timing_client() as client:
        tasks, lag, start = [], 0.0, time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for arrival, body in zip(arrivals, bodies, strict=True):
                lag = max(lag, await sleep_until(start + arrival.time))
                tasks.append(group.create_task(server.stream(body)))
    figures = summary(arrivals, [task.result() for task in tasks], start, time.perf_counter() - start)
    return figures | client | {"client_lag_seconds": round(lag, 4)}


async def _converse(server: Completions, shape: Conversations, load: Load, rate: float) -> Line:
    conversations = ConversationRun(server, shape, Prompts(load.vocab_size), rate, load.duration)
    with _timing_client() as client:
        arrivals, streams = zip(*await conversations.measure(), strict=True)
    figures = summary(arrivals, streams, conversations.start, load.duration)
    sent = {"sent_rate": round(len(streams) / load.duration, 2)}
    return sent | figures | client | {"client_lag_seconds": round(conversations.lag, 4)}


@contextlib.contextmanager
def _timing_client() -> Iterator[Line]:
    """Yields a line that has the client's share of a core once the block has ended."""
    line: Line = {}
    gc.freeze()  # A full garbage collection would stall every stream.
    cpu, start = time.thread_time(), time.perf_counter()
    try:
        yield line
    finally:
        gc.unfreeze()
    line["client_cpu_share"] = round((time.thread_time() - cpu) / (time.perf_counter() - start), 2)


def summary(arrivals: Sequence[Arrival], streams: Sequence[Stream], start: float, seconds: float) -> Line:
    """A run's figures. The first token is timed from when its request was due. Tokens of one event are 0 s apart."""
    errors = [stream.error for stream in streams if stream.error]
    if len(errors) == len(streams):
        raise errors[0]
    done = [(arrival, stream) for arrival, stream in zip(arrivals, streams, strict=True) if not stream.error]
    tokens, chunks = sum(stream.tokens for _, stream in done), sum(len(stream.times) for _, stream in done)
    cached = [stream.cached_tokens for _, stream in done if stream.cached_tokens is not None]
    latencies: dict[str, Any] = {
        "ttft": [stream.times[0] - start - arrival.time for arrival, stream in done],
        "itl": np.concatenate([np.zeros(tokens - chunks), *(np.diff(stream.times) for _, stream in done)]),
        "tpot": [(each.times[-1] - each.times[0]) / (each.tokens - 1) for _, each in done if each.tokens > 1],
    }
    return {
        "requests": len(streams),
        "failed": len(errors),
        "first_error": str(errors[0]) if errors else None,
        "wrong_length": sum(stream.tokens != arrival.row.output for arrival, stream in done),
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(arrival.row.prompt for arrival, _ in done),
        "cached_tokens": sum(cached) if cached else None,
        "output_tokens": tokens,
        "output_tokens_per_second": round(tokens / seconds, 1),
        "tokens_per_chunk": round(tokens / chunks, 3),
        **{
            f"{name}_p{rank}_seconds": round(float(np.percentile(values, rank)), 6) if len(values) else None
            for name, values in latencies.items()
            for rank in (50, 99)
        },
    }


def _warn(line: Line) -> None:
    if line["failed"]:
        log.warning("%(failed)d requests failed, and are not in the latencies. The first: %(first_error)s", line)
    if line["wrong_length"]:
        log.warning("%(wrong_length)d outputs had another length than was asked for, so the load differed.", line)
    if line.get("sent_rate", math.inf) < MIN_SENT_SHARE * line["rate"]:
        log.warning(
            "The conversations sent only %(sent_rate)g of %(rate)g requests a second, as replies were still getting "
            "slower. Either the server is overloaded, or it needs a longer --ramp-up.",
            line,
        )
    if line["client_cpu_share"] > MAX_CLIENT_CPU_SHARE or line["client_lag_seconds"] > MAX_CLIENT_LAG_SECONDS:
        log.warning(
            "This client took %(client_cpu_share).2f of a core and sent up to %(client_lag_seconds).2f s late, "
            "which adds to the latencies.",
            line,
        )
