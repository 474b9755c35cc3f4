"""Times the embedding of passages: `python -m benchmarks.embeddings MODEL`. Prints a JSON line a run.

It sends them with a call for each, as a server gets them, and then all in one call.
"""

import asyncio
import json
import time
from typing import Annotated, Any

import typer

import vattn
from benchmarks.inputs import passages
from vattn.bench.results import Line
from vattn.cli.options import Model, with_engine_flags
from vattn.runtime.config import EngineConfig

WARM_UP_PASSAGES = 256


async def measure(llm: vattn.AsyncLLM, prompts: list[list[int]], one_call: bool) -> Line:
    await llm.reset_prefix_cache()
    calls, start = [prompts] if one_call else [[prompt] for prompt in prompts], time.perf_counter()
    results = [result for call in await asyncio.gather(*map(llm.embed, calls)) for result in call]
    seconds, tokens = time.perf_counter() - start, sum(len(result.prompt_token_ids) for result in results)
    return {
        "workload": "embeddings+one-call" if one_call else "embeddings",
        "seconds": round(seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
        "embeddings": len(results),
        "dimensions": len(results[0].outputs.embedding),
        "prompt_tokens": tokens,
        "cached_tokens": sum(result.num_cached_tokens for result in results),
    }


@with_engine_flags
def main(
    model: Model,
    count: Annotated[int, typer.Option(min=1, help="The number of passages.")] = 4096,
    runs: Annotated[int, typer.Option(min=1)] = 2,
    *,
    settings: dict[str, Any],
) -> None:
    settings |= {"skip_tokenizer_init": True, "runner": "pooling"}
    prompts = passages(EngineConfig(model, **settings).read_model().vocab_size, count)

    async def time_all(llm: vattn.AsyncLLM) -> None:
        await measure(llm, prompts[:WARM_UP_PASSAGES], one_call=False)
        for one_call in [False] * runs + [True] * runs:
            print(json.dumps(await measure(llm, prompts, one_call)), flush=True)

    with vattn.AsyncLLM(model, **settings) as llm:
        asyncio.run(time_all(llm))


if __name__ == "__main__":
    typer.run(main)
