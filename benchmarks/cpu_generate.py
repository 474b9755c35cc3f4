"""vattn against transformers' generate on a CPU, in float32: one request, and 16 of mixed lengths.

Usage: python benchmarks/cpu_generate.py [MODEL]. Prints a JSON line for each, with the median of three runs.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from vattn import LLM, SamplingParams

OUTPUT_TOKENS = 32


def median_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times), 2)


def compare(llm: LLM, peer: torch.nn.Module, lengths: list[int]) -> dict[str, float]:
    prompts = [random.choices(range(100, 10_000), k=length) for length in lengths]
    padded = torch.tensor([[0] * (max(lengths) - len(prompt)) + prompt for prompt in prompts])
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    options = {"do_sample": False, "min_new_tokens": OUTPUT_TOKENS, "max_new_tokens": OUTPUT_TOKENS}
    return {
        "requests": len(prompts),
        "vattn_seconds": median_seconds(lambda: llm.generate(prompts, params, use_tqdm=False)),
        "transformers_seconds": median_seconds(lambda: peer.generate(padded, attention_mask=padded > 0, **options)),
    }


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    random.seed(0)
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with LLM(model, device="cpu", dtype="float32", enable_prefix_caching=False) as llm:
        for lengths in ([64], list(range(16, 257, 16))):
            print(json.dumps(compare(llm, peer, lengths)), flush=True)
