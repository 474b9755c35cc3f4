"""Kills and freezes random ranks under concurrent streams, and checks that no token is lost or repeated. Linux.

Usage: python benchmarks/faults.py MODEL [--faults 20] [--streams 32] ... Prints a JSON line for each fault, and one for
all. It exits with 1 if a request was lost or fails a check.

In float32 every output must equal that of a run without faults. In a 16-bit type, two nearly tied tokens may swap.
So each request that ran during a fault is scored afterwards as a prompt, and each token's log-probability must be
close to the one that was streamed. A lost or repeated token would change the context of all later tokens.
`median_logprob_error_if_a_token_is_lost` shows whether the model depends enough on its context for this check to work.
If it does not, the counts of tokens still show a loss, and so does `changed`, since seeded draws depend on position.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from vattn import LLM, SamplingParams
from vattn.runtime.outputs import RequestOutput

Case = tuple[list[int], SamplingParams]


def cases(count: int, prompt_tokens: int, tokens: int, rng: random.Random) -> list[Case]:
    """Requests that alternate between greedy decoding and seeded sampling."""
    common: dict[str, Any] = {"ignore_eos": True, "logprobs": 0, "detokenize": False}
    return [
        (
            rng.choices(range(256), k=rng.randint(4, prompt_tokens)),
            SamplingParams(temperature=index % 2, seed=index, max_tokens=rng.randint(tokens // 2, tokens), **common),
        )
        for index in range(count)
    ]


def ranks() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline())
            found += [process] * (title.startswith("ray::WorkerActor") or "rank_process import main" in title)
    return found


def inject_fault(llm: LLM, fault_signal: signal.Signals, rng: random.Random, streams: int) -> dict[str, float]:
    """Signal a random rank. Returns the seconds until the engine notices, has new workers, and generates again."""
    engine = llm._frontend.engine

    def wait_until(condition: Callable[[], bool]) -> float:
        while not condition():
            engine.check_ready()
            time.sleep(0.01)
        return time.monotonic()

    before = llm.stats()
    tokens = before.generation_tokens + rng.randint(streams, 16 * streams)
    wait_until(lambda: llm.stats().generation_tokens >= tokens)
    start = time.monotonic()
    rng.choice(ranks()).send_signal(fault_signal)
    times = {"seconds_to_notice": wait_until(lambda: engine.recovering or llm.stats().restarts > before.restarts)}
    times["seconds_to_workers"] = wait_until(lambda: llm.stats().restarts > before.restarts)
    tokens = llm.stats().generation_tokens
    times["seconds_to_resume"] = wait_until(lambda: llm.stats().generation_tokens > tokens)
    return {name: round(then - start, 2) for name, then in times.items()}


def logprob_errors(llm: LLM, results: list[RequestOutput], drop: bool = False) -> list[float]:
    """For each result, the largest gap between a token's streamed log-probability and the one it has in a prompt.

    With `drop`, the prompt lacks a token in the middle of the output, which shows whether the check would notice.
    """
    streamed = [[*zip(r.outputs[0].token_ids, r.outputs[0].logprobs or (), strict=True)] for r in results]
    for pairs in streamed if drop else ():
        del pairs[len(pairs) // 2]
    prompts = [r.prompt_token_ids + [token for token, _ in pairs] for r, pairs in zip(results, streamed, strict=True)]
    scored = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False), use_tqdm=False)
    return [
        max(
            abs(in_stream[token].logprob - found[token].logprob)
            for (token, in_stream), found in zip(pairs, result.prompt_logprobs[-len(pairs) :], strict=True)
        )
        for pairs, result in zip(streamed, scored, strict=True)
    ]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--faults", type=int, default=20, help="every fourth one freezes a rank; the others kill one")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=64, help="the longest prompt")
    parser.add_argument("--tokens", type=int, default=128, help="the longest output")
    parser.add_argument("--tensor-parallel-size", type=int, default=2)
    parser.add_argument("--distributed-executor-backend", choices=["mp", "ray"], default="mp")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--max-num-seqs", type=int)
    parser.add_argument("--keep-memory-on-restart", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default=os.devnull, help="also write the lines to this file")
    return parser.parse_args()


def measure(llm: LLM, options: argparse.Namespace, report: Callable[..., None]) -> dict[str, Any]:
    rng, done = random.Random(options.seed), threading.Event()
    work = cases(options.streams, options.prompt_tokens, options.tokens, rng)
    without_faults = llm.generate([prompt for prompt, _ in work], [params for _, params in work], use_tqdm=False)
    before, resumed = llm.stats(), []

    def repeat(case: Case) -> list[RequestOutput]:
        results = []
        while not done.is_set():
            restarts = llm.stats().restarts
            results.append(result := RequestOutput("", None, case[0]))
            for piece in llm.stream(*case):
                result.add(piece)
            if llm.stats().restarts > restarts:
                resumed.append(result)
        return results

    seconds: dict[str, list[float]] = {}
    with ThreadPoolExecutor(options.streams) as threads:
        streams = [threads.submit(repeat, case) for case in work]
        try:
            for index in range(1, options.faults + 1):
                fault, fault_signal = ("kill", signal.SIGKILL) if index % 4 else ("freeze", signal.SIGSTOP)
                report(fault=fault, **(times := inject_fault(llm, fault_signal, rng, options.streams)))
                seconds.setdefault(fault, []).append(times["seconds_to_resume"])
        finally:
            done.set()
    pairs = [
        (result.outputs[0].token_ids, wanted.outputs[0].token_ids)
        for stream, wanted in zip(streams, without_faults, strict=True)
        for result in stream.result()
    ]
    made = llm.stats().generation_tokens - before.generation_tokens
    return {
        "requests": len(pairs),
        "resumed": len(resumed),
        "restarts": llm.stats().restarts,
        "wrong_length": sum(len(got) != len(wanted) for got, wanted in pairs),
        "tokens_made_less_received": made - sum(len(got) for got, _ in pairs),
        "changed": sum(got != wanted for got, wanted in pairs),
        "logprob_error": max(logprob_errors(llm, resumed)) if resumed else 0,
        "logprob_error_without_faults": max(logprob_errors(llm, without_faults)),
        "median_logprob_error_if_a_token_is_lost": statistics.median(logprob_errors(llm, without_faults, drop=True)),
    } | {fault: {"median": statistics.median(each), "most": max(each)} for fault, each in seconds.items()}


def main() -> int:
    options, began = read_options(), time.monotonic()
    names = ("device", "dtype", "load_format", "max_num_seqs", "tensor_parallel_size", "distributed_executor_backend")
    names += ("keep_memory_on_restart",)

    def report(**line: Any) -> None:
        for file in (output, sys.stdout):
            print(json.dumps(line), file=file, flush=True)

    with (
        open(options.output, "w") as output,
        LLM(options.model, skip_tokenizer_init=True, **{name: getattr(options, name) for name in names}) as llm,
    ):
        report(seconds_to_start=round(time.monotonic() - began, 2))
        report(**(summary := measure(llm, options, report)))
    changed = summary["changed"] and options.dtype == "float32"
    lost = summary["wrong_length"] or summary["tokens_made_less_received"]
    logprobs_agree = summary["logprob_error"] <= 4 * summary["logprob_error_without_faults"] + 0.01
    return int(bool(changed or lost or not logprobs_agree))


if __name__ == "__main__":
    sys.exit(main())
