"""Times an engine in this process on a workload, with no early stop and no detokenising."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vattn.bench.results import Line
from vattn.bench.workloads import ToolResults, Workload, warm_ups
from vattn.runtime.errors import EngineError
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.stats import Histogram

if TYPE_CHECKING:
    from vattn.runtime.frontend.async_llm import AsyncLLM


@dataclass(frozen=True)
class Timer:
    llm: "AsyncLLM"
    temperature: float = 0.0
    top_p: float = 1.0
    adapters: Sequence[LoRARequest] = ()  # A workload's requests take these in turn.

    async def warm_up(self, vocab_size: int) -> None:
        for workload in warm_ups(vocab_size, self.llm.max_model_len):
            await self.generate(workload)

    async def measure(
        self, workload: Workload, tool_results: ToolResults | None = None, one_call: bool = False
    ) -> Line:
        """Run the workload from an empty prefix cache, and return its figures.

        Each request is a call of its own, as on a server, unless `one_call` is set. With `tool_results` the requests
        are conversations: when all have finished a turn, each goes on with its output and a tool's result appended.
        """
        await self.llm.reset_prefix_cache()
        if self.adapters:  # The reset took them off the device, and loading them is not part of the time.
            await self.generate([([0], 1)] * len(self.adapters))
        before, seconds, prompt_tokens, output_tokens = self.llm.stats(), 0.0, 0, 0
        for results in [*(tool_results or ()), None]:
            start = time.perf_counter()
            outputs = await self.generate(workload, one_call)
            seconds += time.perf_counter() - start
            prompt_tokens += sum(len(prompt) for prompt, _ in workload)
            output_tokens += sum(map(len, outputs))
            if results is not None:
                conversations = zip(workload, outputs, results, strict=True)
                workload = [(prompt + output + result, length) for (prompt, length), output, result in conversations]
        after = self.llm.stats()
        steps = after.steps - before.steps
        return {
            "seconds": round(seconds, 3),
            "tokens_per_second": round((prompt_tokens + output_tokens) / seconds, 1),
            "output_tokens_per_second": round(output_tokens / seconds, 1),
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

    async def generate(self, workload: Sequence[tuple[object, int]], one_call: bool = False) -> list[list[int]]:
        """The output token ids of each request, which is any prompt that the engine takes and an output length."""
        adapters = itertools.cycle(self.adapters or [None])
        calls = [workload] if one_call else [[request] for request in workload]
        arguments = [
            ([prompt for prompt, _ in call], [self._params(length, next(adapters)) for _, length in call])
            for call in calls
        ]
        tasks = [asyncio.create_task(self.llm.generate(prompts, params)) for prompts, params in arguments]
        try:
            results = await asyncio.gather(*tasks)
        except BaseException:  # the other calls must not run on into the next workload's time
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise
        outputs = [result.outputs[0] for call in results for result in call]
        for output, (_, length) in zip(outputs, workload, strict=True):
            if len(output.token_ids) != length:
                raise EngineError(
                    f"A request ended after {len(output.token_ids)} of its {length} output tokens, so the time would "
                    f"be too short. The reason: {output.stop_reason or output.finish_reason}"
                )
        return [output.token_ids for output in outputs]

    def _params(self, max_tokens: int, adapter: LoRARequest | None) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature,
            top_p=self.top_p,
            max_tokens=max_tokens,
            ignore_eos=True,
            detokenize=False,
            lora_request=adapter,
        )


def _bound_of_p99(before: Histogram, after: Histogram) -> float | None:
    """The upper bound of the bucket that holds the 99th percentile of the values that were added in between."""
    counts = [new - old for new, old in zip(after.counts, before.counts, strict=True)]
    left = 0.99 * sum(counts)
    for bound, count in zip(after.bounds, counts, strict=False):
        left -= count
        if count and left <= 0:
            return bound
    return None
