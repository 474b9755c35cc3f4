"""A real `vattn serve` at the load that it can serve, and then at ten times that, over HTTP.

    python -m benchmarks.overload MODEL [--seconds 30] [--rounds 2] [--factor 10] [the engine's flags]

In a full phase, clients keep the engine full and the queue half full. In an overloaded one, requests come at random
times, at `factor` times the rate of the phase before, and none is sent again. It prints a JSON line for each phase and
one for all, and exits with 1 if nothing was refused or if a request got neither its whole answer nor a 429.
"""

import asyncio
import json
import os
import random
import signal
import statistics
import sys
import time
from collections import defaultdict
from typing import Annotated, Any

import aiohttp
import psutil
import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import HOST, serving
from benchmarks.serving_overhead import GREEDY
from vattn.cli.options import Model, with_engine_flags

PROMPT_TOKENS, OUTPUT_TOKENS = (16, 112), (16, 48)
RAMP = 0.25  # The share of a phase's length for which it runs before it is measured.


class Phase:
    def __init__(self, session: aiohttp.ClientSession, server: psutil.Process, rng: random.Random) -> None:
        self._session, self._server, self._rng = session, server, rng
        self._seconds: dict[str, list[float]] = defaultdict(list)  # that each request took, by its outcome
        self._ended = False

    async def keep_full(self, clients: int) -> None:
        async def client() -> None:
            while not self._ended:
                await self._request()

        await asyncio.gather(*(client() for _ in range(clients)))

    async def offer(self, rate: float) -> None:
        due = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while not self._ended:
                due += self._rng.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())
                requests.create_task(self._request())

    async def measure(self, load: Any, seconds: float) -> dict[str, Any]:
        running, began = asyncio.create_task(load), time.monotonic()
        await asyncio.sleep(RAMP * seconds)
        first = await self._counters()
        await asyncio.sleep(seconds)
        elapsed, cpu, tokens = (after - before for before, after in zip(first, await self._counters(), strict=True))
        self._ended, sending = True, time.monotonic() - began
        await running
        return {
            "offered_per_second": round(sum(map(len, self._seconds.values())) / sending, 1),
            "tokens_per_second": round(tokens / elapsed, 1),
            "tokens_per_cpu_second": round(tokens / cpu, 1),
            "requests": {outcome: len(each) for outcome, each in self._seconds.items()},
            "median_seconds": {outcome: round(statistics.median(each), 4) for outcome, each in self._seconds.items()},
            "most_seconds": {outcome: round(max(each), 4) for outcome, each in self._seconds.items()},
        }

    async def _counters(self) -> tuple[float, float, float]:
        """The time, the CPU time of the server with its workers, and the tokens that it has made."""
        async with self._session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (sample for family in families for sample in family.samples)
        tokens = sum(sample.value for sample in samples if sample.name == "vattn:generation_tokens_total")
        cpu = sum(sum(each.cpu_times()[:2]) for each in [self._server, *self._server.children(recursive=True)])
        return time.monotonic(), cpu, tokens

    async def _request(self) -> None:
        rng, began = self._rng, time.monotonic()
        prompt, tokens = rng.choices(range(256), k=rng.randint(*PROMPT_TOKENS)), rng.randint(*OUTPUT_TOKENS)
        outcome = "failed"
        try:
            body = GREEDY | {"prompt": prompt, "max_tokens": tokens}
            async with self._session.post("/v1/completions", json=body) as response:
                answer = await response.json()
            if response.status == 429 and "Retry-After" in response.headers:
                outcome = "refused"
            elif response.status == 200 and answer["usage"]["completion_tokens"] == tokens:
                outcome = "answered"
        except (aiohttp.ClientError, TimeoutError) as error:
            print(repr(error), file=sys.stderr)
        self._seconds[outcome].append(time.monotonic() - began)


async def compare(server: psutil.Process, port: int, clients: int, seconds: float, rounds: int, factor: float) -> bool:
    rng, full, overloaded = random.Random(0), [], []
    async with aiohttp.ClientSession(f"http://{HOST}:{port}", connector=aiohttp.TCPConnector(limit=0)) as session:
        await (phase := Phase(session, server, rng)).measure(phase.keep_full(clients), RAMP * seconds)  # a warm-up
        for _ in range(rounds):
            full.append(await (phase := Phase(session, server, rng)).measure(phase.keep_full(clients), seconds))
            print(json.dumps({"phase": "full", **full[-1]}), flush=True)
            rate = factor * full[-1]["tokens_per_second"] / statistics.mean(OUTPUT_TOKENS)
            overloaded.append(await (phase := Phase(session, server, rng)).measure(phase.offer(rate), seconds))
            print(json.dumps({"phase": "overloaded", **overloaded[-1]}), flush=True)
    kept = {
        f"{name}_kept": round(sum(each[name] for each in overloaded) / sum(each[name] for each in full), 3)
        for name in ("tokens_per_second", "tokens_per_cpu_second")
    }
    print(json.dumps(kept))
    failed = any("failed" in each["requests"] for each in full + overloaded)
    return not failed and all("refused" in each["requests"] for each in overloaded)


@with_engine_flags
def main(
    model: Model,
    seconds: Annotated[float, typer.Option(min=1, help="That each phase is measured for.")] = 30,
    rounds: Annotated[int, typer.Option(min=1, help="Pairs of phases.")] = 2,
    factor: Annotated[float, typer.Option(min=1, help="The overload.")] = 10,
    *,
    settings: dict[str, Any],
) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    os.environ.pop("VATTN_API_KEY", None)
    os.environ.pop("VLLM_API_KEY", None)
    batch = settings["max_num_seqs"] = int(settings["max_num_seqs"] or 16)
    with serving(model, settings, f"--max-waiting-requests={batch}") as (server, ports):
        passed = asyncio.run(compare(server, ports["http"], batch + batch // 2, seconds, rounds, factor))
    sys.exit(not passed)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
