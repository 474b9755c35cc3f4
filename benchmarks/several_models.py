"""Several models from one server, with more weights than the device holds: `python benchmarks/several_models.py MODEL`.

Each model has MODEL's shape and random weights from a seed of its own. The script measures a sleeping model's first
token, a skewed trace, and one model's time beside idle ones against a server of its own. It checks every reply against
what an engine with only that model answers. It prints JSON lines, and exits with 1 if a reply was not its model's.
"""

import asyncio
import contextlib
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import vattn
from vattn.bench.remote import Remote
from vattn.runtime.config import EngineConfig
from vattn.runtime.executors.settings import with_worker_process
from vattn.workers.spec.model_config import read_model_config

# Rounding depends on the batch, and random weights have near ties. So a reply is recognized by the likeliest
# candidates for its first token, of which most must be its model's. Those of another seed have nothing to do with them.
CANDIDATES = 20
NUM_PROMPTS = 16
TIMEOUT_SECONDS = 600


class Reply(NamedTuple):
    token_ids: list[int]
    candidates: set[int]


class Timing(NamedTuple):
    model: int
    first_token: float
    is_own: bool
    is_identical: bool


def report(what: str, **figures: object) -> None:
    print(json.dumps({"what": what, **figures}), flush=True)


def seconds(values: Sequence[float]) -> dict[str, float]:
    ordered = sorted(values)
    figures = {"median": statistics.median(ordered), "p99": ordered[int(0.99 * len(ordered))], "max": ordered[-1]}
    return {name: round(value, 3) for name, value in figures.items()}


def answer_alone(settings: dict[str, Any], prompts: list[list[int]], output: int) -> tuple[list[Reply], int]:
    """The replies of an engine that has never slept, and the size of its weights."""
    params = vattn.SamplingParams(temperature=0, max_tokens=output, ignore_eos=True, logprobs=CANDIDATES)
    config = with_worker_process(EngineConfig(**settings, enforce_eager=True))  # So this process takes no GPU memory.
    with vattn.LLM(**vars(config)) as llm:
        outputs = [each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False)]
        return [Reply(each.token_ids, set(each.logprobs[0])) for each in outputs], llm.stats().weight_bytes


@contextlib.contextmanager
def serving(config: dict[str, Any]) -> Iterator[str]:
    """Runs `vattn serve` with this config file, and yields its URL."""
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "serve.yaml"), Path(folder, "log")
        path.write_text(json.dumps(config | {"port": 0, "grpc_port": 0, "api_key": "benchmark"}))
        command = [sys.executable, "-m", "vattn", "serve", "--config", str(path), "--disable-uvicorn-access-log"]
        with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
            try:
                while not (found := re.search(r" at (http://\S+), and gRPC", log.read_text())):
                    if server.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                yield found[1]
            finally:
                server.terminate()


class Load:
    """Sends the prompts to a server's models, and checks the replies."""

    def __init__(self, remote: Remote, prompts: list[list[int]], expected: list[list[Reply]], output: int) -> None:
        self._remote, self._prompts, self._expected, self._output = remote, prompts, expected, output
        self.timings: list[Timing] = []

    async def ask(self, model: int, prompt: int, delay: float = 0) -> Timing:
        await asyncio.sleep(delay)
        body = {"model": f"model-{model}", "prompt": self._prompts[prompt], "max_tokens": self._output, "stream": True}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": CANDIDATES}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        start, first_token, reply = time.perf_counter(), 0.0, Reply([], set())
        async with await self._remote.open("/v1/completions", json.dumps(body).encode()) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    sys.exit(f"A request failed: {event}")
                choice = event["choices"][0]
                if choice["token_ids"] and not reply.token_ids:
                    first_token = time.perf_counter() - start
                    reply.candidates.update(int(each.split(":")[1]) for each in choice["logprobs"]["top_logprobs"][0])
                reply.token_ids.extend(choice["token_ids"] or ())
        shared = [len(reply.candidates & replies[prompt].candidates) for replies in self._expected]
        is_own = [number for number, count in enumerate(shared) if count > CANDIDATES // 2] == [model]
        self.timings.append(Timing(model, first_token, is_own, reply.token_ids == self._expected[model][prompt][0]))
        return self.timings[-1]

    async def models(self) -> list[dict[str, Any]]:
        return (await self._remote.get("/status"))["sharing"][0]["models"]

    async def wake_sleepers(self, count: int) -> None:
        """One request at a time, each to the model that has slept longest, with the server at rest."""
        times, order = [], list(range(len(self._expected)))
        for number in range(count):
            models = await self.models()
            if (model := next((each for each in order if models[each]["state"] == "asleep"), None)) is None:
                return report("first token of a sleeping model", skipped="All the models fit at once. See --awake.")
            times.append((await self.ask(model, number % NUM_PROMPTS)).first_token)
            order.append(order.pop(order.index(model)))
            await asyncio.sleep(times[-1])  # A model counts as idle after as long as its wake took.
        report("first token of a sleeping model", requests=count, **seconds(times))

    async def skewed_trace(self, requests: int, rate: float, skew: float) -> None:
        """Poisson arrivals. The share of the model of rank r is proportional to 1 / r ** skew, as in Zipf's law."""
        rng, numbers, at, calls = random.Random(0), range(len(self._expected)), 0.0, []
        for model in rng.choices(numbers, [1 / (number + 1) ** skew for number in numbers], k=requests):
            calls.append(self.ask(model, rng.randrange(NUM_PROMPTS), at := at + rng.expovariate(rate)))
        before, start = await self.models(), time.perf_counter()
        timings = await asyncio.gather(*calls)
        took, after = time.perf_counter() - start, await self.models()
        wakes = [new["switches"]["wakes"] - old["switches"]["wakes"] for old, new in zip(before, after, strict=True)]
        first_token = seconds([each.first_token for each in timings])
        report("skewed trace", requests=requests, seconds=round(took, 2), wakes=sum(wakes), first_token=first_token)
        for model in numbers:
            if own := [each.first_token for each in timings if each.model == model]:
                report(f"model-{model} in it", requests=len(own), wakes=wakes[model], first_token=seconds(own))

    async def time_first_model(self, rounds: int) -> float:
        """The median time for all the prompts at once, after a round that wakes the model and fills its cache."""
        times = []
        for _ in range(rounds + 1):
            start = time.perf_counter()
            await asyncio.gather(*(self.ask(0, prompt) for prompt in range(NUM_PROMPTS)))
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])


def main(
    model: str,
    models: Annotated[int, typer.Option(min=2)] = 6,
    awake: Annotated[int | None, typer.Option(min=1, help="Models that fit at once. A CPU needs this.")] = None,
    device: str = "auto",
    requests: Annotated[int, typer.Option(min=1, help="In the skewed trace.")] = 240,
    rate: Annotated[float, typer.Option(min=0.01, help="Requests a second.")] = 4,
    skew: float = 1.5,
    prompt_tokens: int = 256,
    output_tokens: int = 64,
    wakes: Annotated[int, typer.Option(min=1, help="Requests to a sleeping model.")] = 12,
    rounds: Annotated[int, typer.Option(min=0, help="Timings of the model that is alone; 0 for none.")] = 7,
    turn_seconds: float = 5,
) -> None:
    rng, vocab_size = random.Random(0), read_model_config(model).vocab_size
    prompts = [rng.choices(range(vocab_size), k=prompt_tokens) for _ in range(NUM_PROMPTS)]
    shared = {"load_format": "dummy", "skip_tokenizer_init": True, "device": device}
    entries = [{"model": model, "seed": number + 1} for number in range(models)]
    with ThreadPoolExecutor(min(awake or 2, 3)) as threads:
        answers = list(threads.map(lambda entry: answer_alone(shared | entry, prompts, output_tokens), entries))
    expected, weight_bytes = [replies for replies, _ in answers], answers[0][1]
    entries = [entry | {"served_model_name": f"model-{number}"} for number, entry in enumerate(entries)]
    sharing = {"max_host_weights": models * weight_bytes, "model_turn_seconds": turn_seconds}
    sharing |= {"max_awake_weights": awake * weight_bytes} if awake else {}
    report("models", count=models, weight_gb_in_all=round(models * weight_bytes / 1e9, 3))
    timings: list[Timing] = []

    async def measure(url: str, has_several: bool) -> float | None:
        async with Remote(url, "benchmark", TIMEOUT_SECONDS) as remote:
            load = Load(remote, prompts, expected, output_tokens)
            if has_several:
                await load.wake_sleepers(wakes)
                await load.skewed_trace(requests, rate, skew)
            alone = await load.time_first_model(rounds) if rounds else None
            timings.extend(load.timings)
            return alone

    with serving(shared | sharing | {"models": entries}) as url:
        beside_others = asyncio.run(measure(url, has_several=True))
    if beside_others:
        with serving(shared | entries[0]) as url:
            usual = asyncio.run(measure(url, has_several=False))
        times = {"seconds_beside_idle_models": beside_others, "seconds_in_its_own_server": usual}
        times["ratio"] = beside_others / usual
        report("a model that is alone", **{name: round(value, 3) for name, value in times.items()})
    own, identical = sum(each.is_own for each in timings), sum(each.is_identical for each in timings)
    report("replies", count=len(timings), from_their_model=own, identical_in_every_token=identical)
    if own < len(timings):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
