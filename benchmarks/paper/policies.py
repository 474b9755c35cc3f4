"""Step latency and the time to the first token, under each of the paper's policies for hiding the cost of mapping."""

import asyncio
import contextlib
import random
import time
from typing import Annotated, Any

import typer

from vattn import AsyncLLM, SamplingParams
from vattn.bench import results
from vattn.bench.profile import SETTLE_STEPS, GrowingBatch
from vattn.bench.recording import recording
from vattn.cli.options import Label, Model, Output, with_engine_flags
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError

# Each policy turns on more switches than the one before, and is run in an engine of its own. The last is the default.
SWITCHES = ("background_mapping", "deferred_reclamation", "eager_allocation")
POLICIES = {
    "synchronous": (False, False, False),
    "deferred reclamation": (False, True, False),
    "also eager, and in the background": (True, True, True),
}
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
REST_SECONDS = 0.06  # A pause between requests, in which the idle engine can map pages ahead.


async def first_tokens(llm: AsyncLLM, vocab_size: int, lengths: list[int], runs: int, record: results.Record) -> None:
    """Time uncached prompts on an empty pool, and with the pages that a prompt of the same length has left mapped."""
    rng = random.Random(0)
    for length in lengths:
        await llm.generate([rng.choices(range(vocab_size), k=length)], ONE_TOKEN)
        for _ in range(runs):
            await llm.reset_prefix_cache()
            for situation in ("on an empty pool", "after one as long"):
                prompt = rng.choices(range(vocab_size), k=length)
                await asyncio.sleep(REST_SECONDS)
                before, start = llm.stats(), time.perf_counter()
                await llm.generate([prompt], ONE_TOKEN)
                seconds, waited = time.perf_counter() - start, llm.stats().stalled_seconds - before.stalled_seconds
                record(
                    {"kind": "first_token", "prompt_tokens": length, "situation": situation}
                    | {"seconds": round(seconds, 6), "mapping_wait_seconds": round(waited, 6)}
                )


async def step_latency(llm: AsyncLLM, vocab_size: int, size: int, context: int, steps: int) -> results.Line:
    """Time decode steps in which one request after another reaches `context` tokens: a page's end in both layouts."""
    await llm.reset_prefix_cache()
    async with contextlib.aclosing(GrowingBatch(llm, vocab_size)) as batch:
        if (
            await batch.grow([max(context - early, 1) for early in random.Random(0).choices(range(steps), k=size)])
            is None
        ):
            raise ConfigError(f"There is no room for {size} requests of {context} tokens. Lower --batch or --context.")
        await batch.time_steps(SETTLE_STEPS)
        before = llm.stats()
        seconds = await batch.time_steps(steps)
        after = llm.stats()
    return {
        "kind": "steps",
        "batch": size,
        "mapped_bytes": after.running_bytes - before.running_bytes,
        "stalled_steps": after.stalled_steps - before.stalled_steps,
        "mapping_wait_seconds": round(after.stalled_seconds - before.stalled_seconds, 6),
        "step_seconds": [round(each, 5) for each in seconds],
    }


@with_engine_flags
def policies(
    model: Model,
    prompt_tokens: Annotated[list[int] | None, typer.Option(min=1, help="By default 256, 2048 and 16384.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Times that each first token is timed.")] = 3,
    batch: Annotated[int, typer.Option(min=1, help="Requests that decode together.")] = 32,
    context: Annotated[int, typer.Option(min=1, help="The length that they reach while they are timed.")] = 1024,
    steps: Annotated[int, typer.Option(min=1, help="Decoding steps to time.")] = 256,
    output: Output = None,
    label: Label = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Time first tokens under three allocation policies, and decoding steps with background mapping off and on."""
    vocab_size = EngineConfig(model, **settings).read_model().vocab_size
    settings |= {"skip_tokenizer_init": True, "enable_prefix_caching": False, "max_num_seqs": batch}

    async def measure(policy: str, record: results.Record) -> None:
        switches = dict(zip(SWITCHES, POLICIES[policy], strict=True))
        async with AsyncLLM(model, **settings | switches) as llm:
            lengths = prompt_tokens or [min(length, llm.max_model_len - 1) for length in (256, 2048, 16384)]
            await first_tokens(llm, vocab_size, lengths, runs, lambda line: record(line | {"policy": policy}))
            if switches["deferred_reclamation"]:
                line = await step_latency(llm, vocab_size, batch, context, steps)
                record(line | {"mapping": "in the background" if switches["background_mapping"] else "synchronous"})

    with recording(output, label or settings["kv_layout"]) as record:
        for policy in POLICIES:
            asyncio.run(measure(policy, record))
