"""The application's ingress: the HTTP routes, the gRPC methods, and the methods of its deployment handle."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, cast

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from vattn.deploy.serve.handle_calls import RemoteLLM
from vattn.deploy.serve.health import HealthServicer
from vattn.deploy.serve.replica_client import BothRolesClient, ReplicaClient
from vattn.deploy.serve.services import RemoteGrpc, RemoteHttp
from vattn.deploy.serve.settings import Settings
from vattn.runtime.api.common.garbage_collection import shorten_collections
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.common.listening import find_api_keys
from vattn.runtime.api.grpc.service import InferenceService
from vattn.runtime.api.grpc.servicer import Servicer
from vattn.runtime.api.http.app import build_app
from vattn.runtime.outputs import EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput


class Gateway(Servicer, HealthServicer):
    """Checks the API key, and sends each call on to an engine replica.

    `generate`, `chat`, `stream`, `embed` and `score` work like `AsyncLLM`'s, and also take `model`. They are for
    callers inside the cluster, and take no key.
    """

    def __init__(
        self,
        handle: DeploymentHandle[Any],
        settings: Settings,
        _sigterm_hook: None,
        prefill: DeploymentHandle[Any] | None = None,
    ) -> None:
        # This node's environment may hold a key although that of the process which built the application did not.
        api_keys = find_api_keys(settings.api_keys)
        self._replicas = BothRolesClient(handle, settings, prefill) if prefill else ReplicaClient(handle, settings)
        limits = replace(settings.limits, max_waiting_requests=settings.max_waiting_requests)
        gate = Gate(limits, settings.max_num_seqs * settings.max_replicas)
        self._http_service = RemoteHttp(self._replicas, gate)
        model_name, own_id = settings.model_names[0], serve.get_replica_context().replica_id.unique_id
        self._asgi_app = build_app(self._http_service, model_name, api_keys, gate.limits, settings.http, own_id)
        super().__init__(cast(InferenceService, RemoteGrpc(self._replicas, gate)), api_keys, gate.limits)
        shorten_collections()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._asgi_app

    async def generate(self, *args: Any, model: str | None = None, **options: Any) -> list[RequestOutput]:
        return await RemoteLLM(self._replicas, model).generate(*args, **options)

    async def chat(self, *args: Any, model: str | None = None, **options: Any) -> list[RequestOutput]:
        return await RemoteLLM(self._replicas, model).chat(*args, **options)

    async def stream(self, *args: Any, model: str | None = None, **options: Any) -> AsyncGenerator[RequestOutput, None]:
        async with contextlib.aclosing(RemoteLLM(self._replicas, model).stream(*args, **options)) as pieces:
            async for piece in pieces:
                yield piece

    async def embed(self, *args: Any, model: str | None = None, **options: Any) -> list[EmbeddingRequestOutput]:
        return await RemoteLLM(self._replicas, model).embed(*args, **options)

    async def score(self, *args: Any, model: str | None = None, **options: Any) -> list[ScoringRequestOutput]:
        return await RemoteLLM(self._replicas, model).score(*args, **options)
