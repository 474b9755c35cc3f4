"""Times conversations about generated images: `python -m benchmarks.image_chats MODEL`. Prints a JSON line a run.

Each request is a call of its own, and a turn begins when all conversations have finished the one before.
"""

import asyncio
import json
import time
from typing import Annotated, Any

import typer

import vattn
from benchmarks.inputs import REPLY_TOKENS, ImageChats
from vattn.bench.offline import Timer
from vattn.bench.results import Line
from vattn.cli.options import with_engine_flags


async def measure(timer: Timer, chats: ImageChats) -> Line:
    await timer.llm.reset_prefix_cache()
    before, seconds = timer.llm.stats(), []
    for _ in range(chats.turns):
        start = time.perf_counter()
        replies = await timer.generate([(prompt, REPLY_TOKENS) for prompt in chats.prompts()])
        seconds.append(time.perf_counter() - start)
        chats.add_replies(replies)
    after, counts = timer.llm.stats(), ("prompt_tokens", "cached_tokens", "generation_tokens", "preemptions")
    times = {"seconds": round(sum(seconds), 3), "seconds_by_turn": [round(each, 3) for each in seconds]}
    return times | {name: getattr(after, name) - getattr(before, name) for name in counts}


@with_engine_flags
def main(
    model: Annotated[str, typer.Argument(help="The folder of a Qwen3.5 or Qwen3-VL model, or of its shape.")],
    chats: Annotated[int, typer.Option(min=1)] = 16,
    turns: Annotated[int, typer.Option(min=1)] = 4,
    image_size: Annotated[tuple[int, int], typer.Option(help="The width and the height.")] = (1024, 768),
    runs: Annotated[int, typer.Option(min=1)] = 2,
    *,
    settings: dict[str, Any],
) -> None:
    async def time_all(timer: Timer) -> None:
        # Each run has images of its own, since an engine may keep more of an image than the prefix cache does.
        await measure(timer, ImageChats(model, chats, min(turns, 2), image_size, seed=runs))  # the warm-up
        for run in range(runs):
            figures = await measure(timer, ImageChats(model, chats, turns, image_size, seed=run))
            print(json.dumps({"workload": "image_chats", **figures}), flush=True)

    with vattn.AsyncLLM(model, **settings | {"skip_tokenizer_init": True}) as llm:
        asyncio.run(time_all(Timer(llm)))


if __name__ == "__main__":
    typer.run(main)
