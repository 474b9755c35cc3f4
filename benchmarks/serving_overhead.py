"""What each way in costs: one workload in process, streamed from `vattn serve` and from Ray Serve, and as a batch job.

    python -m benchmarks.serving_overhead MODEL [--workload NAME | --requests FILE] [--way WAY]... [the engine's flags]

It prints a JSON line for each way. Each starts from an empty prefix cache, and all but the batch job have one warm-up.
"""

import asyncio
import json
import multiprocessing
import operator
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import grpc
import psutil
import typer

import vattn
from benchmarks.servers import HOST, NAME, authorization, flags_of, ray_serve, serving, write_tokenizer
from vattn.bench import workloads
from vattn.bench.workloads import Workload
from vattn.cli.options import Model, with_engine_flags
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub
from vattn.workers.spec.model_config import read_model_config

GREEDY = {"temperature": 0, "ignore_eos": True}
spawn = multiprocessing.get_context("spawn")
barrier: Any = None  # in a client process


class Way(StrEnum):
    IN_PROCESS = "in_process"
    HTTP = "http"
    GRPC = "grpc"
    SERVE_HTTP = "serve-http"
    SERVE_GRPC = "serve-grpc"
    BATCH = "batch"


def time_in_process(model: str, settings: dict[str, Any], warm_up: Workload, work: Workload) -> float:
    """Each request is a call of its own, as a server's are. The scheduler would reorder one call's requests."""

    async def seconds(llm: vattn.AsyncLLM, requests: Workload) -> float:
        await llm.reset_prefix_cache()
        params = (vattn.SamplingParams(max_tokens=count, detokenize=False, **GREEDY) for _, count in requests)
        start = time.perf_counter()
        await asyncio.gather(*map(llm.generate, ([prompt] for prompt, _ in requests), params))
        return round(time.perf_counter() - start, 3)

    with vattn.AsyncLLM(model, **settings | {"skip_tokenizer_init": True}) as llm:
        asyncio.run(seconds(llm, warm_up))
        return asyncio.run(seconds(llm, work))


async def stream_http(port: int, work: Workload) -> tuple[float, list[Counter[str]]]:
    async def one(body: bytes) -> Counter[str]:
        seen: Counter[str] = Counter()
        async with session.post(f"http://{HOST}:{port}/v1/completions", data=body) as response:
            if response.status != 200:
                raise RuntimeError(await response.text())
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if "error" in event:
                        raise RuntimeError(event["error"])
                    if event["choices"]:
                        seen.update(pieces=1, characters=len(event["choices"][0]["text"]))
                    else:
                        seen["tokens"] = event["usage"]["completion_tokens"]
        return seen

    common = GREEDY | {"model": NAME, "stream": True, "stream_options": {"include_usage": True}}
    bodies = [json.dumps(common | {"prompt": prompt, "max_tokens": count}).encode() for prompt, count in work]
    connector, headers = aiohttp.TCPConnector(limit=0), [("Content-Type", "application/json"), authorization()]
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        barrier.wait()
        return time.monotonic(), await asyncio.gather(*map(one, bodies))


async def stream_grpc(port: int, work: Workload) -> tuple[float, list[Counter[str]]]:
    async def one(request: pb.GenerateRequest) -> Counter[str]:
        seen: Counter[str] = Counter()
        async for response in stub.GenerateStream(request, metadata=[authorization()]):
            for output in (output for result in response.results for output in result.outputs):
                seen.update(pieces=1, characters=len(output.text), tokens=len(output.token_ids))
        return seen

    requests = [
        pb.GenerateRequest(prompts=[{"token_ids": {"ids": prompt}}], sampling_params=GREEDY | {"max_tokens": count})
        for prompt, count in work
    ]
    async with grpc.aio.insecure_channel(f"{HOST}:{port}") as channel:
        stub = InferenceStub(channel)
        await asyncio.wait_for(channel.channel_ready(), 60)
        barrier.wait()
        return time.monotonic(), await asyncio.gather(*map(one, requests))


def join_clients(shared: Any) -> None:
    global barrier
    barrier = shared


def run_client(way: str, port: int, work: Workload) -> tuple[float, float, float, Counter[str]]:
    """Return when the client started and ended, the CPU time that it took, and the counts of what it received."""
    cpu = time.process_time()
    try:
        start, streams = asyncio.run({"http": stream_http, "grpc": stream_grpc}[way](port, work))
    except Exception as error:  # some do not survive pickling, and the pool would wait for ever
        barrier.abort()
        raise RuntimeError(f"{way}: {error!r}") from error
    end = time.monotonic()
    if [seen["tokens"] for seen in streams] != [count for _, count in work]:
        raise RuntimeError(f"{way}: a stream had another number of tokens than it asked for.")
    return start, end, time.process_time() - cpu, sum(streams, Counter())


def time_served(pool: Any, clients: int, way: str, port: int, work: Workload, server: psutil.Process) -> dict[str, Any]:
    def cpu_seconds() -> list[float]:
        return [sum(process.cpu_times()[:2]) for process in family]

    family = [server, *server.children(recursive=True)]
    before = cpu_seconds()
    shares = [(way, port, work[nth::clients]) for nth in range(clients)]
    starts, ends, client_cpus, counts = zip(*pool.starmap(run_client, shares, chunksize=1), strict=True)
    seconds, seen = max(ends) - min(starts), sum(counts, Counter())
    return {
        "seconds": round(seconds, 3),
        "output_tokens_per_second": round(seen["tokens"] / seconds, 1),
        **seen,
        "busiest_server_cpu_share": round(max(map(operator.sub, cpu_seconds(), before)) / seconds, 2),  # by process
        "busiest_client_cpu_share": round(max(client_cpus) / seconds, 2),
    }


def time_batch_job(model: str, settings: dict[str, Any], work: Workload, folder: str) -> float:
    """The time from the engine's start to the last saved row, as the job logs it."""
    requests, answers = Path(folder, "requests.jsonl"), Path(folder, "answers.jsonl")
    requests.write_text("\n".join(json.dumps(GREEDY | {"prompt": prompt, "max_tokens": n}) for prompt, n in work))
    command = [sys.executable, "-m", "vattn", "batch", model, "-i", requests, "-o", answers, *flags_of(settings)]
    job = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if job.returncode or not (found := re.search(rf"{sum(n for _, n in work)} tokens in ([\d.]+) s", job.stderr)):
        sys.exit(f"The batch job did not generate all the tokens:\n{job.stderr}")
    return float(found[1])


@with_engine_flags
def main(
    model: Model,
    requests: Annotated[Path | None, typer.Option(help="A file as for `vattn bench`, in place of --workload.")] = None,
    way: Annotated[list[Way] | None, typer.Option(help="The ways to time. The default is all.")] = None,
    clients: Annotated[int, typer.Option(min=1, help="Processes that send the requests.")] = 4,
    workload: Annotated[str, typer.Option(help="A built-in workload. Of agent, only the first turn is sent.")] = "chat",
    *,
    settings: dict[str, Any],
) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    os.environ |= {"VATTN_API_KEY": secrets.token_hex(), "no_grpc_proxy": HOST}
    ways, vocab_size = way or list(Way), read_model_config(model, settings["revision"]).vocab_size
    work = workloads.read(requests) if requests else workloads.built_in(workload, vocab_size)
    warm_up = [(prompt[:600], min(count, 16)) for prompt, count in work[:32]]
    baseline = None

    def report(way: Way, **measured: Any) -> None:
        over = {"over_in_process": round(measured["seconds"] / baseline - 1, 4)} if baseline else {}
        print(json.dumps({"way": way, **measured, **over}), flush=True)

    if Way.IN_PROCESS in ways:
        with ProcessPoolExecutor(1, spawn) as own_process:  # a process keeps some of the GPU's memory until it ends
            seconds = own_process.submit(time_in_process, model, settings, warm_up, work).result()
        report(Way.IN_PROCESS, seconds=seconds)
        baseline = seconds

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = settings["tokenizer"] or write_tokenizer(folder, vocab_size)
        settings |= {"tokenizer": tokenizer, "skip_tokenizer_init": False}
        for start, its_ways in ((serving, [Way.HTTP, Way.GRPC]), (ray_serve, [Way.SERVE_HTTP, Way.SERVE_GRPC])):
            if not (its_ways := [each for each in its_ways if each in ways]):
                continue
            with (
                spawn.Pool(clients, join_clients, [spawn.Barrier(clients, timeout=120)]) as pool,
                start(model, settings) as (server, ports),
                vattn.Client(f"{HOST}:{ports['grpc']}", api_key=os.environ["VATTN_API_KEY"], timeout=60) as control,
            ):
                for each in its_ways:
                    protocol = each.removeprefix("serve-")
                    for requests_of_run in (warm_up, work):
                        control.reset_prefix_cache()
                        measured = time_served(pool, clients, protocol, ports[protocol], requests_of_run, server)
                    report(each, **measured)
        if Way.BATCH in ways:
            report(Way.BATCH, seconds=time_batch_job(model, settings, work, folder))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
