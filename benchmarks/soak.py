"""Mixed lengths, shared prefixes and aborts in a tight pool, and then a check that nothing was lost or has leaked.

Usage: python -m benchmarks.soak [--device cuda | --setup NAME] [--seconds 1200] [--mappings 0] [--output FILE] ...

The model is small and has random weights. On a GPU its cache is Llama-3.1-8B's 128 KiB a token, and the worker takes
about 5 GiB in all. The starting levels are read after a warm-up under the same load. It prints JSON lines, and exits
with 1 if the last one lists problems. --setup runs one of benchmarks/setups.py in place of the plain Llama.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

import psutil

from benchmarks import levels
from benchmarks.setups import SETUPS, Setup, save_setup
from benchmarks.soak_load import FAILURES, FeatureLoad, Load
from vattn import AsyncLLM

VOCABULARY = 1024
SHAPES = {  # layers, heads, KV heads, a head's size, the hidden size; a token's bytes, a page's, and the context
    "cpu": (2, 4, 2, 16, 64, 512, 4 << 10, 4608),
    "cuda": (32, 32, 8, 128, 1024, 128 << 10, 2 << 20, 9216),
}
POOL_CONTEXTS = 2  # The pool has room for this many requests of the full context length.
SETTLE_SECONDS = 30  # The longest wait for the levels to fall. gRPC keeps an idle thread for at least 20 s.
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
SETTINGS: dict[str, Any] = {
    "distributed_executor_backend": "mp",
    "attention_backend": "benchmarks.levels:reporting_backend",
    "kv_cache_idle_seconds": 0.2,
    "max_num_seqs": 128,
    "max_worker_restarts": 0,  # so that any fault ends the run
}


def plain_llama(folder: Path, device: str, context: int | None) -> Setup:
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
    settings = {
        "device": device,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "page_size": page_bytes,
        "kv_cache_memory": POOL_CONTEXTS * context * token_bytes,
        "max_num_batched_tokens": context // 4,
    }
    return Setup(str(folder), settings, vocabulary=VOCABULARY)


def ask(worker: Connection, what: str) -> Any:
    worker.send(what)
    return worker.recv()


def levels_at_rest(llm: AsyncLLM, workers: list[Connection]) -> dict[str, dict[str, int]]:
    """The levels after the idle engine has given its pages back of its own accord."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while llm.stats().pool_bytes and time.monotonic() < deadline:
        time.sleep(0.05)
    names = ("running", "waiting", "pool_bytes", "mapped_bytes", "snapshots", "adapter_bytes")
    found = {"ledger": {name: getattr(llm.stats(), name) for name in names}, "driver": levels.own_levels()}
    return found | {f"worker {number}": ask(worker, "levels") for number, worker in enumerate(workers)}


def leaks(start: dict[str, dict[str, int]], end: dict[str, dict[str, int]]) -> list[str]:
    found = [f"the ledger's {name} is {value}" for name, value in end["ledger"].items() if value]
    for process in (name for name in start if name != "ledger"):
        graphs = end[process].get("graphs", 0) - start[process].get("graphs", 0)
        for name, before in start[process].items():
            slack = {"heap_bytes": HEAP_SLACK * before, "graphs": before}.get(name, SLACK.get(name, 0))
            slack += graphs * GRAPH_SLACK.get(name, 0)
            if end[process][name] > before + slack and name != "device_free_bytes":
                found.append(f"{process}: {name} rose from {before} to {end[process][name]}")
    return found


def soak(
    llm: AsyncLLM, setup: Setup, workers: list[Connection], options: argparse.Namespace, report: Callable[..., None]
) -> list[str]:
    def mapped() -> int:
        return sum(ask(worker, "mapped") for worker in workers)

    load = (FeatureLoad if options.setup else Load)(llm, setup, options.clients, options.seed)
    until = time.monotonic() + options.warm_up
    asyncio.run(load.run(lambda: time.monotonic() < until))
    report(start=(start := levels_at_rest(llm, workers)))
    before, mapped_before, began = llm.stats(), mapped(), time.monotonic()
    load.outcomes = Counter({name: count for name, count in load.outcomes.items() if name in FAILURES})
    lines, counters = 0, ["steps", "prompt_tokens", "cached_tokens", "generation_tokens", "preemptions"]
    needed = {"page_mappings": max(options.mappings, 1), "aborted": 1, "cached_tokens": 1, "preemptions": 1}
    if options.setup:
        needed |= {"scored": 1, "controls": 1}
    if "speculative_config" in setup.settings:
        counters += ["draft_tokens", "accepted_tokens"]
        needed["accepted_tokens"] = 1

    def progress() -> dict[str, Any]:
        stats = llm.stats()
        return {
            "seconds": round(time.monotonic() - began, 1),
            "page_mappings": mapped() - mapped_before,
            **load.outcomes,
            **{name: getattr(stats, name) - getattr(before, name) for name in counters},
        }

    def too_few(totals: dict[str, Any]) -> list[str]:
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
    while (problems := leaks(start, end := levels_at_rest(llm, workers))) and time.monotonic() < deadline:
        time.sleep(1)
    problems += [f"{totals[name]} requests were {name}" for name in FAILURES if name in totals]
    problems += too_few(totals)
    report(**totals, end=end, problems=problems)
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--setup", choices=list(SETUPS), help="a model with many features on, on a CPU")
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
    if options.setup and (options.device != "cpu" or options.context):
        parser.error("a --setup has its own --device and --context")

    def report(**line: Any) -> None:
        for file in (output, sys.stdout):
            print(json.dumps(line), file=file, flush=True)

    with (
        open(options.output, "w") as output,
        tempfile.TemporaryDirectory() as folder,
        Listener(f"{folder}/levels", backlog=16) as listener,
    ):
        os.environ.update(SMALL_CACHES | {levels.SOCKET: listener.address, levels.DEVICE: options.device})
        if options.setup:
            setup = save_setup(options.setup, Path(folder))
        else:
            setup = plain_llama(Path(folder), options.device, options.context)
        with AsyncLLM(setup.model, **setup.settings | SETTINGS) as llm:
            workers = [listener.accept() for _ in range(llm._frontend.config.num_workers)]
            return int(bool(soak(llm, setup, workers, options, report)))


if __name__ == "__main__":
    sys.exit(main())
