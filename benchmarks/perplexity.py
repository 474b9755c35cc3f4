"""A model's perplexity in bfloat16, with FP8 weights, with an FP8 cache as well, and rounded to each format of 4 bits.

Usage: python -m benchmarks.perplexity [MODEL] [--out FILE]. Prints a JSON line for each, and appends it to FILE.
The text is Query 31 of Newton's Opticks (see NOTICE), scored in pieces that each start with no context.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.four_bit import save_four_bit
from vattn import LLM, SamplingParams
from vattn.workers.spec.files import SMALL_FILES, locate

PIECE = 1024  # tokens
FORMS: dict[str, dict[str, str]] = {
    "unquantised": {},
    "fp8 weights": {"quantization": "fp8"},
    "fp8 weights and cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
FOUR_BIT_FORMS = ("w4a16", "awq", "mxfp4", "nvfp4")  # the other forms round as one of these does


def measure(model: str, pieces: list[list[int]], **settings: Any) -> dict[str, float]:
    limits = {"max_model_len": PIECE + 1, "max_num_batched_tokens": PIECE, "max_num_seqs": 2}
    with LLM(model, skip_tokenizer_init=True, enforce_eager=True, **limits, **settings) as llm:
        results = llm.generate(pieces, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scores = [
        entry[token].logprob
        for result in results
        for token, entry in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return {"tokens": len(scores), "perplexity": round(math.exp(-sum(scores) / len(scores)), 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("opticks.txt"))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--attention-backend", default="auto")
    parser.add_argument("--forms", nargs="+", choices=(forms := [*FORMS, *FOUR_BIT_FORMS]), default=forms)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text("utf-8-sig"), verbose=False)
    pieces = [tokens[start : start + PIECE] for start in range(0, len(tokens), PIECE)]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    for form in options.forms:
        with tempfile.TemporaryDirectory() as rounded:
            if form in FOUR_BIT_FORMS:
                save_four_bit(locate(options.model, None, [*SMALL_FILES, "*.safetensors"]), form, Path(rounded))
            settings = {"dtype": options.dtype, "attention_backend": options.attention_backend, **FORMS.get(form, {})}
            figures = measure(options.model if form in FORMS else rounded, pieces, **settings)
        line = json.dumps({"form": form, "device": device, "dtype": options.dtype, **figures})
        print(line, flush=True)
        if options.out:
            with options.out.open("a") as file:
                print(line, file=file)
