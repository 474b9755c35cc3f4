"""Times `LLM.update_weights` for a whole model: `python -m benchmarks.weight_update MODEL`. Prints a JSON line a run.

The trainer's tensors are on the engine's device. They are given as a dict, and as an iterator, which is what
`named_parameters()` returns. It exits with 1 if the new weights did not change the model's output.
"""

import json
import sys
import time
from typing import Annotated, Any

import torch
import typer

import vattn
from benchmarks.inputs import trainer_weights
from vattn.cli.options import Model, with_engine_flags
from vattn.runtime.config import EngineConfig
from vattn.runtime.executors.settings import local_device


def likeliest_tokens(llm: vattn.LLM) -> set[int]:
    params = vattn.SamplingParams(temperature=0, max_tokens=1, logprobs=20, detokenize=False)
    return set(llm.generate([list(range(100))], params, use_tqdm=False)[0].outputs[0].logprobs[0])


@with_engine_flags
def main(model: Model, runs: Annotated[int, typer.Option(min=1)] = 3, *, settings: dict[str, Any]) -> None:
    device = local_device(EngineConfig(model, **settings))
    weights = trainer_weights(model, device)
    size = {"tensors": len(weights), "bytes": sum(tensor.nbytes for tensor in weights.values())}
    with vattn.LLM(model, **settings | {"skip_tokenizer_init": True}) as llm:
        old = likeliest_tokens(llm)
        for form in ["dict", "iterator"] * runs:
            start = time.perf_counter()
            llm.update_weights(weights if form == "dict" else iter(weights.items()))
            if device != "cpu":
                torch.cuda.synchronize(device)
            updated = time.perf_counter()
            new = likeliest_tokens(llm)
            times = {"seconds": updated - start, "seconds_for_next_token": time.perf_counter() - updated}
            figures = {name: round(value, 4) for name, value in times.items()}
            print(json.dumps({"workload": f"update_weights+{form}", **figures, **size}), flush=True)
            if len(new & old) > len(old) // 2:
                sys.exit("The update did not change the model's likeliest tokens.")


if __name__ == "__main__":
    typer.run(main)
