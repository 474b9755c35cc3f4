"""How often drafts are accepted with real weights: SmolLM2-135M drafting for 360M, and `ngram`.

Usage: python benchmarks/acceptance.py. Prints a JSON line for each method and task, and takes minutes on a CPU.
"""

import json
import sys
from typing import Any

from vattn import LLM, SamplingParams

MODEL, DRAFTER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTS, OUTPUT_TOKENS = 3, 96
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I cook rice?",
    "What is the difference between a process and a thread?",
    "Write a Python function that tests whether a number is prime.",
    "Write an email that asks a colleague to move a meeting.",
]
FUNCTIONS = [
    """def mean_by_key(rows):
    totals, counts = {}, {}
    for key, value in rows:
        totals[key] = totals.get(key, 0) + value
        counts[key] = counts.get(key, 0) + 1
    return {key: totals[key] / counts[key] for key in totals}""",
    """def search(rows, wanted):
    low, high = 0, len(rows)
    while low < high:
        middle = (low + high) // 2
        if rows[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low""",
    """def save(path, rows):
    with open(path, "w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            file.write(f"{number}: {row.strip()}")
    print("Saved", len(rows), "lines to", path)""",
]
EDITS = [
    f"{change} Reply with the whole function.\n\n```python\n{function}\n```"
    for function in FUNCTIONS
    for change in ("Rename the argument `rows` to `items`.", "Add a docstring of one line to this function.")
]
TASKS = {"chat": (QUESTIONS, 0.0), "chat at temperature 0.8": (QUESTIONS, 0.8), "edit": (EDITS, 0.0)}


def answers(method: dict[str, Any] | None) -> dict[str, list[list[int]]]:
    config, tokens = method and method | {"num_speculative_tokens": DRAFTS, "adaptive": False}, {}
    with LLM(MODEL, dtype="float32", max_model_len=512, speculative_config=config) as llm:
        for task, (prompts, temperature) in TASKS.items():
            before, params = llm.stats(), SamplingParams(temperature=temperature, seed=0, max_tokens=OUTPUT_TOKENS)
            results = llm.chat([[{"role": "user", "content": each}] for each in prompts], params, use_tqdm=False)
            tokens[task], after = [list(result.outputs[0].token_ids) for result in results], llm.stats()
            if method:
                accepted = after.accepted_tokens - before.accepted_tokens
                line = {"method": method["method"], "task": task, "output_tokens": sum(map(len, tokens[task]))}
                line["accepted_share"] = round(accepted / (after.draft_tokens - before.draft_tokens), 3)
                line["tokens_a_step"] = round(1 + accepted / (after.drafts - before.drafts), 2)
                print(json.dumps(line), flush=True)
    return tokens


if __name__ == "__main__":
    expected = answers(None)
    for method in {"method": "draft_model", "model": DRAFTER}, {"method": "ngram"}:
        if answers(method) != expected:
            sys.exit(f"{method['method']} has changed the tokens.")
    print("Every answer has the same tokens as without speculation.")
