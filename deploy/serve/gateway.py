"""The application's ingress: the HTTP routes, the gRPC methods, and the methods of its deployment handle."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, cast

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from vattn.deploy.serve.engines import Engines
from vattn.deploy.serve.health import Health
from vattn.deploy.serve.prefixes import Salted
from vattn.deploy.serve.services import RemoteGrpc, RemoteHttp
from vattn.deploy.serve.settings import Settings
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.listening import find_api_key
from vattn.runtime.api.grpc.service import InferenceService
from vattn.runtime.api.grpc.servicer import Servicer
from vattn.runtime.api.http.app import build_app
from vattn.runtime.frontend.chat import AsyncChatMixin
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.prompts import Params, Prompt, normalize_prompt, normalize_prompts
from vattn.runtime.sampling_params import SamplingParams


class Gateway(Servicer, Health, AsyncChatMixin):
    """`generate`, `chat` and `stream` are `AsyncLLM`'s. They are for callers inside the cluster, and take no key."""

    def __init__(self, handle: DeploymentHandle[Any], settings: Settings) -> None:
        api_key = find_api_key(settings.api_key)  # this node's environment may have one, where the builder's had not
        self._engines = Engines(handle, settings.engine["enable_prefix_caching"], settings.min_replicas == 0)
        gate = Gate(settings.limits, settings.batch * settings.max_replicas)
        self._checked = RemoteHttp(self._engines, gate)
        self._http = build_app(self._checked, settings.model_names[0], api_key, gate.limits)
        super().__init__(cast(InferenceService, RemoteGrpc(self._engines, gate)), api_key, gate.limits)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._http

    async def generate(self, prompts: Any, sampling_params: Params = None) -> list[RequestOutput]:
        pairs = normalize_prompts(prompts, sampling_params)
        each = [prompt for prompt, _ in pairs], [params for _, params in pairs]
        results: list[RequestOutput] = await self._engines.call(
            "python.generate", *each, prompt=lambda: _salted(*pairs[0])
        )
        return results

    async def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        pair = normalize_prompt(prompt, sampling_params)
        call = self._engines.stream("python.stream", *pair, prompt=lambda: _salted(*pair))
        async with contextlib.aclosing(call) as batches:
            async for first, *later in batches:
                for piece in later:
                    first.add(piece)
                yield first


def _salted(prompt: Prompt, params: SamplingParams) -> Salted:
    return prompt, params.cache_salt
