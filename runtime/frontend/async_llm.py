"""`AsyncLLM`, which runs a model inside an asyncio program."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, Self

from vattn.runtime.frontend.chat import AsyncChatMixin
from vattn.runtime.frontend.llm import BaseLLM
from vattn.runtime.frontend.pooling import pooling_results, prepare_pooling
from vattn.runtime.frontend.pooling_methods import AsyncPoolingMixin
from vattn.runtime.frontend.streaming import collect_outputs, stream_outputs
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Params, normalize_prompt, normalize_prompts
from vattn.runtime.sampling_params import SamplingParams


class AsyncLLM(BaseLLM, AsyncChatMixin, AsyncPoolingMixin):
    """Has `LLM`'s methods as coroutines. Cancelling a coroutine aborts its requests."""

    async def generate(self, prompts: Any, sampling_params: Params = None) -> list[RequestOutput]:
        pairs = normalize_prompts(prompts, self._or_defaults(sampling_params))
        generations = await asyncio.to_thread(self._frontend.prepare_all, pairs)
        return await collect_outputs(self._frontend, generations)

    async def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        pair = normalize_prompt(prompt, self._or_defaults(sampling_params))
        generation = await asyncio.to_thread(self._frontend.prepare, *pair)
        async with contextlib.aclosing(stream_outputs(self._frontend, [generation])) as pieces:
            async for _, piece in pieces:
                yield piece

    async def reset_prefix_cache(self) -> None:
        await asyncio.to_thread(self._frontend.engine.reset_prefix_cache)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._frontend.engine.sleep)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._frontend.engine.wake_up)

    async def _pool(self, task: PoolingTask) -> list[Any]:
        prompts = await asyncio.to_thread(prepare_pooling, self._frontend, task)
        return await asyncio.to_thread(list, pooling_results(task, await collect_outputs(self._frontend, prompts)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)
