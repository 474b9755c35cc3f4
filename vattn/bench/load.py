"""A load test: sends requests to a server at fixed rates, each when it is due, however far behind the server is."""

import asyncio
import gc
import logging
import math
import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vattn.bench.arrivals import Arrival, Prompts, rows_that_fit, schedule, trace_seconds
from vattn.bench.completions import Completions, Stream
from vattn.bench.remote import Remote
from vattn.bench.results import Line, Record
from vattn.bench.traces import Row

log = logging.getLogger(__name__)

WARM_UP_REQUESTS = 16
# Above these limits, the client's own delays distort the latencies. The share is of one core.
MAX_CLIENT_CPU_SHARE, MAX_CLIENT_LAG_SECONDS = 0.8, 0.05


@dataclass(frozen=True)
class Load:
    rows: Sequence[Row]
    rates: Sequence[float | None]  # None sends at the trace's own times.
    duration: float
    poisson: bool
    vocab_size: int
    target: dict[str, float]  # upper limits on fields of a run's line
    search: int  # the number of extra runs that search for the highest rate that meets the target


async def run(url: str, api_key: str | None, timeout: float, model: str | None, load: Load, record: Record) -> None:
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))  # Each open request needs a socket.
    async with Remote(url, api_key, timeout) as remote:
        server = await Completions.connect(remote, model, [load.vocab_size - 1])
        rows = rows_that_fit(load.rows, server.max_model_len)
        if left_out := len(load.rows) - len(rows):
            log.warning("%d requests are left out, as they are longer than %d tokens.", left_out, server.max_model_len)
        warm_up = [Arrival(0, Row(min(row.prompt, 1024), min(row.output, 16)), 0) for row in rows[:WARM_UP_REQUESTS]]
        await _send(server, warm_up, Prompts(load.vocab_size))

        met: dict[float, bool] = {}  # whether each rate met the target

        async def run_at(rate: float | None) -> None:
            arrivals = schedule(rows, rate, load.duration, load.poisson)
            seconds = min(trace_seconds(rows) or math.inf, load.duration)  # Without a rate, a trace is sent once.
            line: Line = {"kind": "load", "rate": rate or len(arrivals) / seconds}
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
    gc.freeze()  # A full garbage collection would stall every stream.
    tasks, lag, cpu, start = [], 0.0, time.thread_time(), time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            for arrival, body in zip(arrivals, bodies, strict=True):
                while (early := start + arrival.time - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                lag = max(lag, -early)
                tasks.append(group.create_task(server.stream(body)))
    finally:
        gc.unfreeze()
    seconds, cpu, streams = time.perf_counter() - start, time.thread_time() - cpu, [task.result() for task in tasks]
    errors = [stream.error for stream in streams if stream.error]
    if len(errors) == len(streams):
        raise errors[0]
    return summary(arrivals, streams, start, seconds) | {
        "first_error": str(errors[0]) if errors else None,
        "client_cpu_share": round(cpu / seconds, 2),
        "client_lag_seconds": round(lag, 4),
    }


def summary(arrivals: Sequence[Arrival], streams: Sequence[Stream], start: float, seconds: float) -> Line:
    """A run's figures. The first token is timed from when its request was due. Tokens of one event are 0 s apart."""
    done = [(arrival, stream) for arrival, stream in zip(arrivals, streams, strict=True) if not stream.error]
    tokens, chunks = sum(stream.tokens for _, stream in done), sum(len(stream.times) for _, stream in done)
    latencies: dict[str, Any] = {
        "ttft": [stream.times[0] - start - arrival.time for arrival, stream in done],
        "itl": np.concatenate([np.zeros(tokens - chunks), *(np.diff(stream.times) for _, stream in done)]),
        "tpot": [(each.times[-1] - each.times[0]) / (each.tokens - 1) for _, each in done if each.tokens > 1],
    }
    return {
        "requests": len(streams),
        "failed": len(streams) - len(done),
        "wrong_length": sum(stream.tokens != arrival.row.output for arrival, stream in done),
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(arrival.row.prompt for arrival, _ in done),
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
    if line["client_cpu_share"] > MAX_CLIENT_CPU_SHARE or line["client_lag_seconds"] > MAX_CLIENT_LAG_SECONDS:
        log.warning(
            "This client took %(client_cpu_share).2f of a core and sent up to %(client_lag_seconds).2f s late, "
            "which adds to the latencies.",
            line,
        )
