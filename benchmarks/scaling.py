"""Measures a model under each way to split it over this machine's GPUs: tensor, pipeline and expert parallelism.

    python benchmarks/scaling.py MODEL --workers 8

It needs only the model's config.json, since the weights are random. It prints a row of a Markdown table for each
layout. A layout that the engine refuses, such as one with too few workers for the weights, gets the reason instead.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from vattn import LLM, ConfigError, SamplingParams
from vattn.runtime.config import EngineConfig


class Layout(NamedTuple):
    tensor_parallel_size: int
    pipeline_parallel_size: int
    enable_expert_parallel: bool

    def __str__(self) -> str:
        return f"-tp {self[0]} -pp {self[1]}" + " -ep" * self.enable_expert_parallel


class Figures(NamedTuple):
    prefill_tokens_per_second: float
    batch_tokens_per_second: float  # of the output, with the prompts' time included
    single_ms_per_token: float


def layouts(max_workers: int, has_experts: bool) -> Iterator[Layout]:
    """Every split of 1, 2, 4 and so on workers, and of `max_workers`."""
    for workers in sorted({max_workers, *(2**power for power in range(max_workers.bit_length()))}):
        for stages in (each for each in range(1, workers + 1) if workers % each == 0):
            yield Layout(workers // stages, stages, False)
            if has_experts and stages < workers:
                yield Layout(workers // stages, stages, True)


def measure(llm: LLM, prompts: list[list[int]], output_tokens: int, runs: int) -> Figures:
    def seconds(batch: list[list[int]], max_tokens: int) -> float:
        """The median of the runs, after one that warms up."""
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
        times = []
        for _ in range(1 + runs):
            start = time.perf_counter()
            results = llm.generate(batch, params)
            times.append(time.perf_counter() - start)
            if any(len(each.outputs[0].token_ids) != max_tokens for each in results):
                raise RuntimeError("A request ended early, so the time would be too short.")
        return statistics.median(times[1:])

    return Figures(
        sum(map(len, prompts)) / seconds(prompts, 1),
        len(prompts) * output_tokens / seconds(prompts, output_tokens),
        1e3 * seconds([prompts[0][:1]], output_tokens) / output_tokens,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--workers", type=int, default=torch.cuda.device_count() or 1, help="by default, all GPUs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args(arguments)
    if min(args.workers, args.requests, args.prompt_tokens, args.output_tokens, args.runs) < 1:
        parser.error("Every number must be at least 1.")

    settings: dict[str, Any] = {
        "device": args.device,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "enable_prefix_caching": False,
        "max_model_len": args.prompt_tokens + args.output_tokens,
        "distributed_executor_backend": "mp",  # also for one worker, so that all rows pay for the same transport
    }
    model, rng = EngineConfig(args.model, **settings).read_model(), random.Random(0)
    prompts = [rng.choices(range(model.vocab_size), k=args.prompt_tokens) for _ in range(args.requests)]
    print("| layout | prefill, tokens/s | batch, output tokens/s | against the first | one request, ms a token |")
    print("|---|---|---|---|---|")
    first = 0.0
    for layout in layouts(args.workers, bool(model.moe)):
        try:
            with LLM(args.model, **settings | layout._asdict()) as llm:
                prefill, batch, single = measure(llm, prompts, args.output_tokens, args.runs)
        except ConfigError as error:
            print(f"| `{layout}` | {error} | | | |", flush=True)
            continue
        first = first or batch
        print(f"| `{layout}` | {prefill:,.0f} | {batch:,.0f} | {batch / first:.2f} | {single:.2f} |", flush=True)


if __name__ == "__main__":
    main()
