"""The methods of the application's deployment handle, for one model."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from vattn.deploy.serve.replica_client import PromptReader, ReplicaClient
from vattn.runtime.frontend.chat import AsyncChatMixin
from vattn.runtime.frontend.pooling_methods import AsyncPoolingMixin
from vattn.runtime.lora.names import adapter_name
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Adapters, Params, Prompt, normalize_prompt, normalize_prompts, with_adapters
from vattn.runtime.sampling_params import SamplingParams, checked_text


class RemoteLLM(AsyncChatMixin, AsyncPoolingMixin):
    """`AsyncLLM`'s methods, run by a replica. Without a name, the model is the application's first."""

    def __init__(self, replicas: ReplicaClient, model: str | None) -> None:
        self._replicas, self._model = replicas, None if model is None else checked_text("model", model)

    async def generate(
        self, prompts: Any, sampling_params: Params = None, *, lora_request: Adapters = None
    ) -> list[RequestOutput]:
        pairs = normalize_prompts(prompts, with_adapters(sampling_params, lora_request))
        columns = [prompt for prompt, _ in pairs], [params for _, params in pairs]
        results: list[RequestOutput] = await self._replicas.call(
            "python.generate", *columns, self._model, prompt=self._routing(*pairs[0])
        )
        return results

    async def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None, *, lora_request: LoRARequest | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        pair = normalize_prompt(prompt, with_adapters(sampling_params, lora_request))
        call = self._replicas.stream("python.stream", *pair, self._model, prompt=self._routing(*pair))
        async with contextlib.aclosing(call) as messages:
            async for first, *later in messages:
                for piece in later:
                    first.add(piece)
                yield first

    async def _pool(self, task: PoolingTask) -> list[Any]:
        return list(
            await self._replicas.call("python.pool", task, self._model, prompt=self._replicas.by_model(self._model))
        )

    def _routing(self, prompt: Prompt, params: SamplingParams) -> PromptReader:
        return lambda: (adapter_name(params) or self._model, (prompt, params.cache_salt))
