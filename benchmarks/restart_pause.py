"""Kills the worker under one stream with a long prompt: `python -m benchmarks.restart_pause MODEL`. Linux.

It prints a JSON line for the prefill, and one for each kill, whose `seconds_to_resume` is the stream's pause.
`recomputed_tokens` may be off by the two steps that are in flight. See --keep-memory-on-restart.
"""

import contextlib
import json
import random
import signal
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import vattn
from benchmarks.faults import inject_fault
from vattn.bench.results import Line
from vattn.cli.options import Model, with_engine_flags
from vattn.runtime.config import EngineConfig

MIN_OUTPUT_TOKENS = 1000  # The stream must not reach the context limit before the last kill.


def measure(llm: vattn.LLM, prompt: list[int], kills: int) -> Iterator[Line]:
    if (room := llm.max_model_len - len(prompt)) < MIN_OUTPUT_TOKENS:
        raise typer.BadParameter(f"--prompt-tokens can be at most {llm.max_model_len - MIN_OUTPUT_TOKENS} here.")
    params = vattn.SamplingParams(temperature=0, max_tokens=room, ignore_eos=True, detokenize=False)
    rng, start = random.Random(0), time.perf_counter()
    with contextlib.closing(llm.stream(prompt, params)) as stream:
        received = len(next(stream).outputs[0].token_ids)
        yield {"prompt_tokens": len(prompt), "seconds_to_first_token": round(time.perf_counter() - start, 2)}
        for kill in range(1, kills + 1):
            before = llm.stats()
            times = inject_fault(llm, signal.SIGKILL, rng, streams=1)
            after = llm.stats()
            while received < after.generation_tokens:
                received += len(next(stream).outputs[0].token_ids)
            computed = int(after.step_tokens.total - before.step_tokens.total)
            generated = after.generation_tokens - before.generation_tokens
            yield {"kill": kill, **times, "recomputed_tokens": computed - generated}


@with_engine_flags
def main(
    model: Model,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 100_000,
    kills: Annotated[int, typer.Option(min=1)] = 2,
    *,
    settings: dict[str, Any],
) -> None:
    settings |= {"skip_tokenizer_init": True, "distributed_executor_backend": "mp"}
    ids = range(EngineConfig(model, **settings).read_model().vocab_size)
    with vattn.LLM(model, **settings) as llm:
        for line in measure(llm, random.Random(0).choices(ids, k=prompt_tokens), kills):
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    typer.run(main)
