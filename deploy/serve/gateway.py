"""The application's ingress: the HTTP routes, the gRPC methods, and the methods of its deployment handle."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, cast

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from vattn.deploy.serve.health import HealthServicer
from vattn.deploy.serve.replica_client import ReplicaClient
from vattn.deploy.serve.services import RemoteGrpc, RemoteHttp
from vattn.deploy.serve.settings import Settings
from vattn.runtime.api.common.garbage_collection import shorten_collections
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.listening import find_api_keys
from vattn.runtime.api.grpc.service import InferenceService
from vattn.runtime.api.grpc.servicer import Servicer
from vattn.runtime.api.http.app import build_app
from vattn.runtime.engine.routing import SaltedPrompt
from vattn.runtime.frontend.chat import AsyncChatMixin
from vattn.runtime.frontend.pooling_methods import AsyncPoolingMixin
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Params, Prompt, normalize_prompt, normalize_prompts
from vattn.runtime.sampling_params import SamplingParams


class Gateway(Servicer, HealthServicer, AsyncChatMixin, AsyncPoolingMixin):
    """Checks the API key, and sends each call on to an engine replica.

    `generate`, `chat`, `stream`, `embed` and `score` work like `AsyncLLM`'s. They are for callers inside the cluster,
    and take no key.
    """

    def __init__(self, handle: DeploymentHandle[Any], settings: Settings, _sigterm_hook: None) -> None:
        # This node's environment may hold a key although that of the process which built the application did not.
        api_keys = find_api_keys(settings.api_keys)
        self._replicas = ReplicaClient(handle, settings)
        gate = Gate(settings.limits, settings.max_num_seqs * settings.max_replicas)
        self._http_service = RemoteHttp(self._replicas, gate)
        model_name, own_id = settings.model_names[0], serve.get_replica_context().replica_id.unique_id
        self._asgi_app = build_app(self._http_service, model_name, api_keys, gate.limits, settings.http, own_id)
        super().__init__(cast(InferenceService, RemoteGrpc(self._replicas, gate)), api_keys, gate.limits)
        shorten_collections()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._asgi_app

    async def generate(self, prompts: Any, sampling_params: Params = None) -> list[RequestOutput]:
        pairs = normalize_prompts(prompts, sampling_params)
        columns = [prompt for prompt, _ in pairs], [params for _, params in pairs]
        results: list[RequestOutput] = await self._replicas.call(
            "python.generate", *columns, prompt=lambda: _salted_prompt(*pairs[0])
        )
        return results

    async def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        pair = normalize_prompt(prompt, sampling_params)
        call = self._replicas.stream("python.stream", *pair, prompt=lambda: _salted_prompt(*pair))
        async with contextlib.aclosing(call) as messages:
            async for first, *later in messages:
                for piece in later:
                    first.add(piece)
                yield first

    async def _pool(self, task: PoolingTask) -> list[Any]:
        return list(await self._replicas.call("python._pool", task))


def _salted_prompt(prompt: Prompt, params: SamplingParams) -> SaltedPrompt:
    return prompt, params.cache_salt
