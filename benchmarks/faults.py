"""Kills and freezes random ranks under concurrent streams, and checks that no output changes. Linux, float32.

Usage: python benchmarks/faults.py MODEL [--faults 20] [--streams 32] ... Prints a JSON line for each fault, and one for
all. It exits with 1 if a request was lost or its tokens differ from those of a run without faults.
"""

import argparse
import contextlib
import json
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil

from vattn import LLM, SamplingParams

Case = tuple[list[int], SamplingParams]


def cases(count: int, tokens: int, rng: random.Random) -> list[Case]:
    """Greedy and seeded in turn."""
    return [
        (
            rng.choices(range(256), k=rng.randint(4, 64)),
            SamplingParams(temperature=nth % 2, seed=nth, max_tokens=rng.randint(tokens // 2, tokens), ignore_eos=True),
        )
        for nth in range(count)
    ]


def ranks() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline())
            found += [process] * (title.startswith("ray::WorkerActor") or "vattn.workers.host import" in title)
    return found


def harm(llm: LLM, how: signal.Signals, rng: random.Random, streams: int) -> float:
    """Returns the seconds from the signal to the next token that new workers make."""

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            llm._frontend.engine.check_ready()
            time.sleep(0.01)

    before = llm.stats()
    tokens = before.generation_tokens + rng.randint(streams, 16 * streams)
    wait_until(lambda: llm.stats().generation_tokens >= tokens)
    rng.choice(ranks()).send_signal(how)
    start = time.monotonic()
    wait_until(lambda: llm.stats().restarts > before.restarts)
    tokens = llm.stats().generation_tokens
    wait_until(lambda: llm.stats().generation_tokens > tokens)
    return time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--faults", type=int, default=20, help="every fourth is a freeze")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="in an output, at most")
    parser.add_argument("--tensor-parallel-size", type=int, default=2)
    parser.add_argument("--distributed-executor-backend", choices=["mp", "ray"], default="mp")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, enough = random.Random(options.seed), threading.Event()
    work = cases(options.streams, options.tokens, rng)
    settings = {name: getattr(options, name) for name in ("tensor_parallel_size", "distributed_executor_backend")}

    def repeat(case: Case, expected: list[int]) -> list[bool]:
        same = []
        while not enough.is_set():
            same.append([token for piece in llm.stream(*case) for token in piece.outputs[0].token_ids] == expected)
        return same

    seconds: dict[str, list[float]] = {}
    with (
        ThreadPoolExecutor(options.streams) as threads,
        LLM(options.model, device=options.device, dtype="float32", **settings) as llm,
    ):
        calm = llm.generate([prompt for prompt, _ in work], [params for _, params in work], use_tqdm=False)
        streams = [
            threads.submit(repeat, *each) for each in zip(work, (r.outputs[0].token_ids for r in calm), strict=True)
        ]
        for nth in range(1, options.faults + 1):
            fault, how = ("kill", signal.SIGKILL) if nth % 4 else ("freeze", signal.SIGSTOP)
            seconds.setdefault(fault, []).append(took := round(harm(llm, how, rng, options.streams), 1))
            print(json.dumps({"fault": fault, "seconds_to_resume": took}), flush=True)
        enough.set()
        same = [each for stream in streams for each in stream.result()]
        summary = {"requests": len(same), "changed": same.count(False), "restarts": llm.stats().restarts}
    times = {fault: {"median": statistics.median(each), "most": max(each)} for fault, each in seconds.items()}
    print(json.dumps(summary | times))
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main())
