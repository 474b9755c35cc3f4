"""Times an engine in this process on a workload: greedy, with no early stop and no detokenising."""

import time
from typing import TYPE_CHECKING, Any

from vattn.bench.workloads import Workload
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.stats import Histogram

if TYPE_CHECKING:
    from vattn.runtime.frontend.llm import LLM


def warm_up(llm: "LLM", vocab_size: int, **sampling: Any) -> None:
    output = min(16, llm.max_model_len // 2)
    length = min(600, llm.max_model_len - output)
    measure(llm, [([(n + 5) % vocab_size] * length, output) for n in range(32)], **sampling)


def measure(llm: "LLM", workload: Workload, temperature: float = 0.0, top_p: float = 1.0) -> dict[str, Any]:
    """It starts from an empty prefix cache."""
    prompts = [prompt for prompt, _ in workload]
    params = [
        SamplingParams(temperature=temperature, top_p=top_p, max_tokens=count, ignore_eos=True, detokenize=False)
        for _, count in workload
    ]
    llm.reset_prefix_cache()
    before, start = llm.stats(), time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds, after = time.perf_counter() - start, llm.stats()
    output = sum(len(result.outputs[0].token_ids) for result in results)
    steps = after.steps - before.steps
    return {
        "seconds": round(seconds, 3),
        "tokens_per_second": round((sum(map(len, prompts)) + output) / seconds, 1),
        "output_tokens_per_second": round(output / seconds, 1),
        "peak_mapped_bytes": after.peak_mapped_bytes,
        "peak_running_bytes": after.peak_running_bytes,
        "mean_unused_share": round((after.unused_share_total - before.unused_share_total) / steps, 4),
        "mapping_wait_seconds": round(after.stalled_seconds - before.stalled_seconds, 4),
        "p99_between_tokens_seconds": _bound_of_p99(before.time_between_tokens, after.time_between_tokens),
        "steps": steps,
        "preemptions": after.preemptions - before.preemptions,
        "cached_tokens": after.cached_tokens - before.cached_tokens,
        "pool_tokens": after.ceiling_bytes // after.token_bytes,
    }


def _bound_of_p99(before: Histogram, after: Histogram) -> float | None:
    """The upper bound of the bucket that holds the 99th percentile."""
    counts = [new - old for new, old in zip(after.counts, before.counts, strict=True)]
    left = 0.99 * sum(counts)
    for bound, count in zip(after.bounds, counts, strict=False):
        left -= count
        if count and left <= 0:
            return bound
    return None
