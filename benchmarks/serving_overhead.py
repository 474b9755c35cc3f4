"""What the network costs: one workload in process, then streamed over HTTP and over gRPC from a real `vattn serve`.

    python benchmarks/serving_overhead.py MODEL [--requests FILE] [--no-in-process] [the engine's flags]

It prints a JSON line for each way. Each has one warm-up and starts from an empty prefix cache.
"""

import asyncio
import contextlib
import ctypes
import json
import multiprocessing
import os
import random
import signal
import socket
import string
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from http.client import HTTPConnection
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import grpc
import psutil
import typer

import vattn
from vattn.bench import workloads
from vattn.bench.workloads import Workload
from vattn.cli.options import Model, with_engine_flags
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub
from vattn.runtime.config import EngineConfig

HOST, NAME = "127.0.0.1", "benchmark"
PR_SET_PDEATHSIG = 1
GREEDY = {"temperature": 0, "ignore_eos": True}
spawn = multiprocessing.get_context("spawn")
barrier: Any = None  # in a client process


def write_tokenizer(folder: str, vocab_size: int) -> str:
    """A byte-level BPE of made-up words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    rng, merges, stems = random.Random(0), [], ["Ġ", *string.ascii_lowercase]
    vocab = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    while len(vocab) < vocab_size:
        stem, letter = rng.choice(stems), rng.choice(string.ascii_lowercase)
        if stem + letter not in vocab:
            vocab[stem + letter] = len(vocab)
            merges.append((stem, letter))
            stems += [stem + letter] * (len(stem) < 7)
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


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
    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        barrier.wait()
        return time.monotonic(), await asyncio.gather(*map(one, bodies))


async def stream_grpc(port: int, work: Workload) -> tuple[float, list[Counter[str]]]:
    async def one(request: pb.GenerateRequest) -> Counter[str]:
        seen: Counter[str] = Counter()
        async for response in stub.GenerateStream(request):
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
    cpu = sum(server.cpu_times()[:2])
    shares = [(way, port, work[nth::clients]) for nth in range(clients)]
    starts, ends, client_cpus, counts = zip(*pool.starmap(run_client, shares, chunksize=1), strict=True)
    seconds, seen = max(ends) - min(starts), sum(counts, Counter())
    return {
        "seconds": round(seconds, 3),
        "output_tokens_per_second": round(seen["tokens"] / seconds, 1),
        **seen,
        "server_cpu_share": round((sum(server.cpu_times()[:2]) - cpu) / seconds, 2),  # without its worker processes
        "busiest_client_cpu_share": round(max(client_cpus) / seconds, 2),
    }


def flags_of(settings: dict[str, Any]) -> Iterator[str]:
    for setting in fields(EngineConfig):
        value, name = settings.get(setting.name, setting.default), setting.name.replace("_", "-")
        if value != setting.default:
            yield f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"


@contextlib.contextmanager
def serving(model: str, settings: dict[str, Any], *more: str) -> Iterator[tuple[psutil.Process, dict[str, int]]]:
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        ports = {"http": first.getsockname()[1], "grpc": second.getsockname()[1]}
    flags = [f"--port={ports['http']}", f"--grpc-port={ports['grpc']}", f"--served-model-name={NAME}"]
    prctl = ctypes.CDLL(None).prctl
    server = psutil.Popen(
        [sys.executable, "-m", "vattn", "serve", model, *flags, *more, *flags_of(settings)],
        stdout=sys.stderr,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),  # in case this process is killed outright
    )
    try:
        while True:
            if server.poll() is not None:
                sys.exit("The server did not start.")
            with contextlib.suppress(OSError), contextlib.closing(HTTPConnection(HOST, ports["http"], 5)) as probe:
                probe.request("GET", "/health")
                if probe.getresponse().status == 200:
                    break
            time.sleep(0.1)
        yield server, ports
    finally:
        if server.poll() is None:
            family = [server, *server.children(recursive=True)]
            server.terminate()
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                server.wait(15)
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@with_engine_flags
def main(
    model: Model,
    requests: Annotated[Path | None, typer.Option(help="A workload as for `vattn bench`, in place of chat.")] = None,
    in_process: Annotated[bool, typer.Option(help="Time the engine without a server first.")] = True,
    http: Annotated[bool, typer.Option(help="Time HTTP as well as gRPC.")] = True,
    clients: Annotated[int, typer.Option(min=1, help="Processes that send the requests.")] = 4,
    *,
    settings: dict[str, Any],
) -> None:
    from vattn.workers.spec.model_config import read_model_config

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    os.environ.pop("VATTN_API_KEY", None)
    os.environ.pop("VLLM_API_KEY", None)
    os.environ["no_grpc_proxy"] = HOST  # noqa: SIM112
    vocab_size = read_model_config(model, settings["revision"]).vocab_size
    work = workloads.read(requests) if requests else workloads.built_in("chat", vocab_size)
    warm_up = [(prompt[:600], min(count, 16)) for prompt, count in work[:32]]
    baseline = None
    if in_process:
        with ProcessPoolExecutor(1, spawn) as own_process:  # a process keeps some of the GPU's memory until it ends
            baseline = own_process.submit(time_in_process, model, settings, warm_up, work).result()
        print(json.dumps({"way": "in_process", "seconds": baseline}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        settings |= {"tokenizer": settings["tokenizer"] or write_tokenizer(folder, vocab_size)}
        with (
            serving(model, settings | {"skip_tokenizer_init": False}) as (server, ports),
            spawn.Pool(clients, join_clients, [spawn.Barrier(clients, timeout=120)]) as pool,
            vattn.Client(f"{HOST}:{ports['grpc']}", timeout=60) as control,
        ):
            for way, port in ((way, port) for way, port in ports.items() if http or way != "http"):
                control.reset_prefix_cache()
                time_served(pool, clients, way, port, warm_up, server)
                control.reset_prefix_cache()
                measured = time_served(pool, clients, way, port, work, server)
                over = {"over_in_process": round(measured["seconds"] / baseline - 1, 4)} if baseline else {}
                print(json.dumps({"way": way, **measured, **over}), flush=True)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
