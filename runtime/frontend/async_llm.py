"""`AsyncLLM`, which runs a model inside an asyncio program."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Collection
from typing import Any, Self

from vattn.runtime.engine.held_requests import PauseMode
from vattn.runtime.frontend.chat import AsyncChatMixin
from vattn.runtime.frontend.llm import BaseLLM
from vattn.runtime.frontend.named_tensors import NamedTensors
from vattn.runtime.frontend.pooling import embedding_result, is_quick_to_prepare, pooling_results, prepare_pooling
from vattn.runtime.frontend.pooling_methods import AsyncPoolingMixin
from vattn.runtime.frontend.streaming import (
    ITEMS_PER_CHOICE,
    RequestEnd,
    collect_outputs,
    run_output_work,
    stream_outputs,
)
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Adapters, Params, normalize_prompt, normalize_prompts
from vattn.runtime.sampling_params import SamplingParams

RESULTS_PER_TURN = 32  # After reading this many of a pooling call's results, it lets the loop's other tasks run.


class AsyncLLM(BaseLLM, AsyncChatMixin, AsyncPoolingMixin):
    """Has `LLM`'s methods as coroutines. Cancelling a coroutine aborts its requests."""

    async def generate(
        self, prompts: Any, sampling_params: Params = None, *, lora_request: Adapters = None
    ) -> list[RequestOutput]:
        pairs = normalize_prompts(prompts, self._params(sampling_params, lora_request))
        generations = await asyncio.to_thread(self._frontend.prepare_all, pairs)
        return await collect_outputs(self._frontend, generations)

    async def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None, *, lora_request: LoRARequest | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        pair = normalize_prompt(prompt, self._params(sampling_params, lora_request))
        generation = await asyncio.to_thread(self._frontend.prepare, *pair)
        async with contextlib.aclosing(stream_outputs(self._frontend, [generation])) as pieces:
            async for _, piece in pieces:
                yield piece

    async def reset_prefix_cache(self) -> None:
        await asyncio.to_thread(self._frontend.engine.reset_prefix_cache)

    async def sleep(self, level: int | None = None, mode: PauseMode = "wait") -> None:
        await asyncio.to_thread(self._frontend.controls.sleep, level, mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> bool:
        return await asyncio.to_thread(self._frontend.controls.wake_up, tags)

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        await asyncio.to_thread(self._frontend.controls.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        self._frontend.controls.resume()

    async def update_weights(self, named_tensors: NamedTensors) -> None:
        await asyncio.to_thread(self._update_weights, named_tensors)

    async def _pool(self, task: PoolingTask) -> list[Any]:
        """Thousands of calls may wait at once, so each holds few objects for the garbage collector to walk."""
        if is_quick_to_prepare(task):
            prompts = prepare_pooling(self._frontend, task)
        else:
            prompts = await asyncio.to_thread(prepare_pooling, self._frontend, task)
        results: list[Any] = []
        try:
            self._frontend.submit(prompts)
            for prompt in prompts:  # An embedding becomes a list while the later prompts still run.
                while not (output := prompt.read()):
                    await RequestEnd(prompt.requests[0])
                results.append(embedding_result(output) if task.queries is None else output)
                if not len(results) % RESULTS_PER_TURN:
                    await asyncio.sleep(0)
        except BaseException:
            for prompt in prompts:
                prompt.abort()
            raise
        if task.queries is None:
            return results
        return await run_output_work(len(results) * ITEMS_PER_CHOICE, list, pooling_results(task, results))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)
