"""Mixed lengths, shared prefixes and aborts in a tight pool, and then a check that nothing was lost or has leaked.

Usage: python benchmarks/soak.py [--device cuda] [--seconds 1200] [--mappings 0] [--output FILE] ...

The model is small and has random weights. On a GPU its cache is Llama-3.1-8B's 128 KiB a token, and the worker takes
about 5 GiB in all. The starting levels are read after a warm-up under the same load. It prints JSON lines, and exits
with 1 if the last one lists problems.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import os
import random
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

import levels
import psutil

from vattn import AsyncLLM, SamplingParams

VOCABULARY = 1024
SHAPES = {  # layers, heads, KV heads, a head's size, the hidden size; a token's bytes, a page's, and the context
    "cpu": (2, 4, 2, 16, 64, 512, 4 << 10, 4608),
    "cuda": (32, 32, 8, 128, 1024, 128 << 10, 2 << 20, 9216),
}
POOL_CONTEXTS = 2  # The pool has room for this many requests of the full context length.
REQUEST_TIMEOUT_SECONDS = 300
SETTLE_SECONDS = 30  # The longest wait for the levels to fall. gRPC ends idle threads only after 20 s.
# A run that has not yet seen an abort, a cache hit, a preemption and enough mappings goes on for up to this long, or
# for half of its length if that is more.
OVERTIME_SECONDS = 60
# Allocators and lazily loaded kernels may raise these levels by this much. No other level may rise at all.
SLACK = {"address_ranges": 128, "torch_allocated_bytes": 16 << 20, "torch_reserved_bytes": 128 << 20}
HEAP_SLACK = 0.05
# A graph that reads shared prefixes is captured when it is first needed, at most once for each graph of the start.
GRAPH_SLACK = {"heap_bytes": 6 << 20, "address_ranges": 8}
# The worker's environment. Without it, two caches would hide a leak: oneDNN keeps a CPU kernel for each of the last
# 1,024 shapes, and glibc does not give back the free end of a thread's own arena.
SMALL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16", "MALLOC_ARENA_MAX": "1"}
SAMPLING_CHOICES: list[dict[str, Any]] = [
    *[{"temperature": 0}] * 4,
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "top_k": 20, "frequency_penalty": 0.3},
    {"temperature": 1, "n": 3},
]


class Load:
    """Clients that each send one request after another."""

    def __init__(self, llm: AsyncLLM, clients: int, seed: int) -> None:
        self._llm, self._clients, self._rng = llm, clients, random.Random(seed)
        self._context, self._sent = llm.max_model_len, itertools.count()
        self._earlier: deque[list[int]] = deque(maxlen=24)  # prompts, and whole conversations
        self.outcomes: Counter[str] = Counter()

    async def run(self, keep_running: Callable[[], bool]) -> None:
        self._sent = itertools.count()

        async def client() -> None:
            while keep_running():
                try:
                    outcome = await asyncio.wait_for(self._request(), REQUEST_TIMEOUT_SECONDS)
                except TimeoutError:
                    outcome = "unanswered"
                self.outcomes[outcome] += 1

        await asyncio.gather(*(client() for _ in range(self._clients)))

    def _length(self, most: int) -> int:
        return int(math.exp(self._rng.uniform(0, math.log(most))))

    def _prompt(self, room: int) -> list[int]:
        rng, start = self._rng, []
        if self._earlier and rng.random() < 0.5:  # the next turn, or a branch
            start = rng.choice(self._earlier)
            start = start[: rng.choice([len(start), rng.randint(1, len(start))])]
        length = rng.randint(room // 2, room) if rng.random() < 0.004 else self._length(self._context // 8)
        prompt = (start + rng.choices(range(VOCABULARY), k=length))[:room]
        self._earlier.append(prompt)
        return prompt

    async def _request(self) -> str:
        rng, tokens = self._rng, self._length(self._context // 64)
        index, sampling = next(self._sent), rng.choice(SAMPLING_CHOICES)
        if index % 500 == 0:  # choices that are admitted together, and then outgrow the pool
            sampling, tokens = {"n": 32}, self._context // 16
        prompt = self._prompt(self._context - tokens)
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=rng.getrandbits(32), **sampling)
        outputs: list[list[int]] = [[] for _ in range(params.n)]
        # One in ten is aborted in mid-stream, and one in twenty after a moment, which is mostly while it is queued.
        wanted = rng.randint(1, tokens) if index % 10 == 5 else math.inf
        reasons = []
        try:
            async with (
                asyncio.timeout(rng.uniform(0, 0.05) if index % 20 == 7 else None),
                contextlib.aclosing(self._llm.stream(prompt, params)) as pieces,
            ):
                async for piece in pieces:
                    for output in piece.outputs:
                        outputs[output.index] += output.token_ids
                        reasons += [output.finish_reason] * bool(output.finish_reason)
                    if len(outputs[0]) >= wanted and not piece.finished:
                        return "aborted"
        except TimeoutError:
            return "aborted"
        self._earlier.append(prompt + outputs[0])
        return "answered" if reasons == ["length"] * params.n and {*map(len, outputs)} == {tokens} else "wrong"


def write_model(folder: Path, device: str, context: int | None) -> dict[str, Any]:
    """Write the model's config.json into the folder, and return the engine's settings."""
    layers, heads, kv_heads, head_dim, hidden, token_bytes, page_bytes, default_context = SHAPES[device]
    context = context or default_context
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))
    return {
        "device": device,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "mp",
        "attention_backend": "levels:reporting_backend",
        "page_size": page_bytes,
        "kv_cache_memory": POOL_CONTEXTS * context * token_bytes,
        "kv_cache_idle_seconds": 0.2,
        "max_num_seqs": 128,
        "max_num_batched_tokens": context // 4,
        "max_worker_restarts": 0,  # so that any fault ends the run
    }


def ask(worker: Connection, what: str) -> Any:
    worker.send(what)
    return worker.recv()


def levels_at_rest(llm: AsyncLLM, worker: Connection) -> dict[str, dict[str, int]]:
    """The levels after the idle engine has given its pages back of its own accord."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while llm.stats().pool_bytes and time.monotonic() < deadline:
        time.sleep(0.05)
    ledger = {name: getattr(llm.stats(), name) for name in ("running", "waiting", "pool_bytes", "mapped_bytes")}
    return {"ledger": ledger, "driver": levels.own_levels(), "worker": ask(worker, "levels")}


def leaks(start: dict[str, dict[str, int]], end: dict[str, dict[str, int]]) -> list[str]:
    found = [f"the ledger's {name} is {value}" for name, value in end["ledger"].items() if value]
    for process in ("driver", "worker"):
        graphs = end[process].get("graphs", 0) - start[process].get("graphs", 0)
        for name, before in start[process].items():
            slack = {"heap_bytes": HEAP_SLACK * before, "graphs": before}.get(name, SLACK.get(name, 0))
            slack += graphs * GRAPH_SLACK.get(name, 0)
            if end[process][name] > before + slack and name != "device_free_bytes":
                found.append(f"the {process}'s {name} rose from {before} to {end[process][name]}")
    return found


def soak(llm: AsyncLLM, worker: Connection, options: argparse.Namespace, report: Callable[..., None]) -> list[str]:
    load, until = Load(llm, options.clients, options.seed), time.monotonic() + options.warm_up
    asyncio.run(load.run(lambda: time.monotonic() < until))
    report(start=(start := levels_at_rest(llm, worker)))
    before, mapped_before, began = llm.stats(), ask(worker, "mapped"), time.monotonic()
    load.outcomes -= Counter(answered=load.outcomes["answered"], aborted=load.outcomes["aborted"])
    lines = 0

    def progress() -> dict[str, Any]:
        stats, names = llm.stats(), ("steps", "prompt_tokens", "cached_tokens", "generation_tokens", "preemptions")
        return {
            "seconds": round(time.monotonic() - began, 1),
            "page_mappings": ask(worker, "mapped") - mapped_before,
            **load.outcomes,
            **{name: getattr(stats, name) - getattr(before, name) for name in names},
        }

    def too_few(totals: dict[str, Any]) -> list[str]:
        needed = {"page_mappings": max(options.mappings, 1), "aborted": 1, "cached_tokens": 1, "preemptions": 1}
        return [f"too few {name}" for name, least in needed.items() if totals.get(name, 0) < least]

    def keep_running() -> bool:
        nonlocal lines
        seconds = time.monotonic() - began
        if lines < (tenths := int(10 * seconds / options.seconds)) <= 15:
            lines = tenths
            report(**progress(), heap_bytes=[*map(levels.heap_bytes, [psutil.Process(), *psutil.Process().children()])])
        overtime = seconds - options.seconds
        return overtime < 0 or (overtime < max(options.seconds / 2, OVERTIME_SECONDS) and bool(too_few(progress())))

    asyncio.run(load.run(keep_running))
    totals, deadline = progress(), time.monotonic() + SETTLE_SECONDS
    while (problems := leaks(start, end := levels_at_rest(llm, worker))) and time.monotonic() < deadline:
        time.sleep(1)
    problems += [f"{totals[name]} requests were {name}" for name in ("wrong", "unanswered") if name in totals]
    problems += too_few(totals)
    report(**totals, end=end, problems=problems)
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--warm-up", type=float, default=20, help="seconds")
    parser.add_argument(
        "--mappings", type=int, default=0, help="the fewest page mappings; the run may go on to reach them"
    )
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--context", type=int, help="in tokens; the requests' lengths and the pool scale with it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default=os.devnull, help="also write the lines to this file")
    options = parser.parse_args()

    def report(**line: Any) -> None:
        for file in (output, sys.stdout):
            print(json.dumps(line), file=file, flush=True)

    with (
        open(options.output, "w") as output,
        tempfile.TemporaryDirectory() as folder,
        Listener(f"{folder}/levels") as listener,
    ):
        os.environ.update(SMALL_CACHES | {levels.SOCKET: listener.address, levels.DEVICE: options.device})
        with AsyncLLM(folder, **write_model(Path(folder), options.device, options.context)) as llm:
            return int(bool(soak(llm, listener.accept(), options, report)))


if __name__ == "__main__":
    sys.exit(main())
