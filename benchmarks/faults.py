"""Kills and freezes random ranks under concurrent streams, and checks that no token is lost or repeated. Linux.

Usage: python -m benchmarks.faults MODEL [--faults 20] [--streams 32] ... Prints a JSON line for each fault, and one for
all. It exits with 1 if a request was lost or fails a check. `--setup NAME` runs one of benchmarks/setups.py in place of
a MODEL.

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
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.setups import SETUPS, TWO_TOKENS, Setup, picture_marker, save_setup
from vattn import LLM, SamplingParams
from vattn.runtime.outputs import CompletionOutput, RequestOutput

# These flags describe the engine for a MODEL. A setup has its own settings.
ENGINE_FLAGS = ("device", "dtype", "load_format", "max_num_seqs", "tensor_parallel_size")
ENGINE_FLAGS += ("distributed_executor_backend", "keep_memory_on_restart")


class Case(NamedTuple):
    tokens: list[int]  # as `Setup.prompt` takes them
    params: SamplingParams


Answer = tuple[Case, CompletionOutput]


def cases(setup: Setup, count: int, prompt_tokens: int, tokens: int, rng: random.Random) -> list[Case]:
    """Requests that alternate between greedy decoding and seeded sampling. Some use each of the setup's features."""
    found: list[Case] = []
    for index in range(count):
        prompt = rng.choices(range(setup.vocabulary), k=rng.randint(4, prompt_tokens))
        params = {"temperature": index % 2, "seed": index, "max_tokens": rng.randint(tokens // 2, tokens)}
        if setup.image_token and index % 3 == 0:
            prompt.insert(rng.randrange(len(prompt)), picture_marker(rng))
        if "speculative_config" in setup.settings and index % 4 == 1:
            params |= TWO_TOKENS
        params["lora_request"] = rng.choice([None, *setup.adapters]) if setup.adapters else None
        found.append(Case(prompt, SamplingParams(ignore_eos=True, logprobs=0, detokenize=False, **params)))
    return found


def ranks() -> list[psutil.Process]:
    """Those that run. A standby process has the same command line, but no socket."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline())
            is_subprocess = "rank_process import main" in title and process.net_connections("tcp")
            found += [process] * bool(title.startswith("ray::WorkerActor") or is_subprocess)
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


def open_files(llm: LLM) -> int:
    """Of the driver, with an empty cache. A dead worker's page can live on only through one of these."""
    llm.reset_prefix_cache()
    time.sleep(1)  # The pool gives its pages back in the background.
    return psutil.Process().num_fds()


def logprob_errors(llm: LLM, setup: Setup, answers: list[Answer], drop: bool = False) -> list[float]:
    """For each answer, the largest gap between a token's streamed log-probability and the one it has in a prompt.

    With `drop`, the prompt lacks a token in the middle of the output, which shows whether the check would notice.
    """
    streamed = [[*zip(setup.as_prompt(each.token_ids), each.logprobs or (), strict=False)] for _, each in answers]
    for pairs in filter(None, streamed) if drop else ():
        del pairs[len(pairs) // 2]
    scored = llm.generate(
        [
            setup.prompt(case.tokens + [token for token, _ in pairs])
            for (case, _), pairs in zip(answers, streamed, strict=True)
        ],
        SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False),
        use_tqdm=False,
        lora_request=[case.params.lora_request for case, _ in answers],
    )
    return [
        max(
            abs(in_stream[token].logprob - found[token].logprob)
            for (token, in_stream), found in zip(pairs, result.prompt_logprobs[-len(pairs) :], strict=True)
        )
        for pairs, result in zip(streamed, scored, strict=True)
        if pairs
    ]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("model", nargs="?")
    model.add_argument("--setup", choices=list(SETUPS), help="a model with many features on, on a CPU")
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
    options = parser.parse_args()
    if options.setup and any(getattr(options, name) != parser.get_default(name) for name in ENGINE_FLAGS):
        parser.error("a --setup has its own engine settings")
    return options


def measure(llm: LLM, setup: Setup, options: argparse.Namespace, report: Callable[..., None]) -> dict[str, Any]:
    rng, done = random.Random(options.seed), threading.Event()
    work = cases(setup, options.streams, options.prompt_tokens, options.tokens, rng)
    results = llm.generate([setup.prompt(case.tokens) for case in work], [case.params for case in work], use_tqdm=False)
    without_faults = [(case, result.outputs[0]) for case, result in zip(work, results, strict=True)]
    files, before, resumed = open_files(llm), llm.stats(), list[Answer]()

    def repeat(case: Case) -> list[CompletionOutput]:
        outputs = []
        while not done.is_set():
            restarts, result = llm.stats().restarts, RequestOutput("", None, [])
            for piece in llm.stream(setup.prompt(case.tokens), case.params):
                result.add(piece)
            outputs.append(result.outputs[0])
            if llm.stats().restarts > restarts:
                resumed.append((case, outputs[-1]))
        return outputs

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
        (output.token_ids, wanted.token_ids)
        for stream, (_, wanted) in zip(streams, without_faults, strict=True)
        for output in stream.result()
    ]
    made = llm.stats().generation_tokens - before.generation_tokens
    return {
        "requests": len(pairs),
        "resumed": len(resumed),
        "restarts": llm.stats().restarts,
        "wrong_length": sum(len(got) != len(wanted) for got, wanted in pairs),
        "tokens_made_less_received": made - sum(len(got) for got, _ in pairs),
        "leaked_files": open_files(llm) - files,
        "changed": sum(got != wanted for got, wanted in pairs),
        "logprob_error": max(logprob_errors(llm, setup, resumed)) if resumed else 0,
        "logprob_error_without_faults": max(logprob_errors(llm, setup, without_faults)),
        "median_logprob_error_if_a_token_is_lost": statistics.median(
            logprob_errors(llm, setup, without_faults, drop=True)
        ),
    } | {fault: {"median": statistics.median(each), "most": max(each)} for fault, each in seconds.items()}


def main() -> int:
    options, began = read_options(), time.monotonic()

    def report(**line: Any) -> None:
        for file in (output, sys.stdout):
            print(json.dumps(line), file=file, flush=True)

    with open(options.output, "w") as output, tempfile.TemporaryDirectory() as folder:
        if options.setup:
            setup = save_setup(options.setup, Path(folder))
        else:
            setup = Setup(options.model, {name: getattr(options, name) for name in ENGINE_FLAGS})
        with LLM(setup.model, skip_tokenizer_init=True, **setup.settings) as llm:
            report(seconds_to_start=round(time.monotonic() - began, 2))
            report(**(summary := measure(llm, setup, options, report)))
    changed = summary["changed"] and options.dtype == "float32"
    lost = summary["wrong_length"] or summary["tokens_made_less_received"]
    logprobs_agree = summary["logprob_error"] <= 4 * summary["logprob_error_without_faults"] + 0.01
    return int(bool(changed or lost or summary["leaked_files"] > 0 or not logprobs_agree))


if __name__ == "__main__":
    sys.exit(main())
