"""Times the workload `few` with random LoRA adapters: `python -m benchmarks.lora MODEL`. Prints a JSON line a run.

The requests take the adapters in turn, which are on the device beforehand. The same engine then runs `few` with none.
"""

import asyncio
import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

import vattn
from benchmarks.inputs import write_adapters
from vattn.bench import workloads
from vattn.bench.offline import Timer
from vattn.cli.options import Model, with_engine_flags
from vattn.runtime.config import EngineConfig


@with_engine_flags
def main(
    model: Model,
    adapters: Annotated[int, typer.Option(min=1)] = 8,
    rank: Annotated[int, typer.Option(min=1)] = 16,
    runs: Annotated[int, typer.Option(min=1)] = 2,
    *,
    settings: dict[str, Any],
) -> None:
    settings |= {"skip_tokenizer_init": True, "enable_lora": True}
    vocab_size = EngineConfig(model, **settings).read_model().vocab_size

    async def time_all(name: str, timer: Timer) -> None:
        await timer.warm_up(vocab_size)
        for _ in range(runs):
            figures = await timer.measure(workloads.built_in("few", vocab_size))
            print(json.dumps({"workload": name, **figures}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        paths = write_adapters(model, Path(folder), adapters, rank)
        requests = [vattn.LoRARequest(path.name, number, str(path)) for number, path in enumerate(paths, 1)]
        with vattn.AsyncLLM(model, **settings) as llm, asyncio.Runner() as runner:
            runner.run(time_all("few+lora", Timer(llm, adapters=requests)))
            print(json.dumps({"adapters": llm.stats().adapters, "adapter_bytes": llm.stats().adapter_bytes}))
            runner.run(time_all("few", Timer(llm)))


if __name__ == "__main__":
    typer.run(main)
