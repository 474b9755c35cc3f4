"""The replicas of an application with prefill apart from decode.

The gateway sends every call to a decode replica, as it does without the option. That replica calls a prefill replica
for each long prompt, and `runtime/disaggregation/` does the rest.
"""

import asyncio
import contextvars
import functools
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from vattn.deploy.serve.replica import Replica
from vattn.deploy.serve.replica_client import ReplicaClient
from vattn.deploy.serve.settings import Settings
from vattn.runtime.config import EngineConfig
from vattn.runtime.disaggregation.decode import DecodeEngine, RemotePrefill
from vattn.runtime.disaggregation.job import PrefillJob
from vattn.runtime.disaggregation.prefill import PrefillEngine
from vattn.runtime.errors import UnavailableError
from vattn.runtime.frontend.processor import Frontend

CHECK_SECONDS = 1  # how often a decode replica asks whether any prefill replica takes jobs
CHECK_TIMEOUT_SECONDS = 2


class PrefillReplica(Replica):
    label_prefix = "prefill-"

    def _open_frontend(self, config: EngineConfig) -> Frontend:
        return Frontend(config, lambda config, executors: PrefillEngine(config, *executors))

    async def prefill(self, job: PrefillJob) -> None:
        request = self._directory.resolve(None).adapter_for(job.adapter_name)
        adapter = self._frontend.need_adapters().get(request) if request else None
        await asyncio.wrap_future(self._engine.run(job, adapter))

    async def check_takes_jobs(self) -> None:
        self._engine.check_takes_jobs()

    @property
    def _engine(self) -> PrefillEngine:
        assert isinstance(self._frontend.engine, PrefillEngine)
        return self._frontend.engine


class DecodeReplica(Replica):
    def __init__(self, settings: Settings, prefill_handle: DeploymentHandle[Any]) -> None:
        self._prefillers, self._options = _RemotePrefillers(ReplicaClient(prefill_handle, settings)), settings.prefill
        super().__init__(settings.engine, settings.model_names, settings.limits)

    def _open_frontend(self, config: EngineConfig) -> Frontend:
        limits = self._options.min_remote_prefill_tokens, self._options.kv_transfer_timeout
        remote = RemotePrefill(self._prefillers, *limits, ray.util.get_node_ip_address())
        return Frontend(config, lambda config, executors: DecodeEngine(config, executors[0], remote))

    async def check_health(self) -> None:
        """Serve calls it before any request, and on the loop that will run those."""
        self._prefillers.start()
        await super().check_health()


class _RemotePrefillers:
    """Implements `Prefillers`. With no replica, Serve would hold a call until there is one, so this keeps asking."""

    def __init__(self, replicas: ReplicaClient) -> None:
        self._replicas, self.is_available = replicas, False
        self._watcher: asyncio.Task[None] | None = None

    def start(self) -> None:
        if not self._watcher:  # In the health check's own context, Serve would take its calls for part of that.
            self._watcher = asyncio.create_task(self._watch(), context=contextvars.Context())

    def submit(self, job: PrefillJob) -> Future[None]:
        assert self._watcher
        return asyncio.run_coroutine_threadsafe(self._run(job), self._watcher.get_loop())

    async def _run(self, job: PrefillJob) -> None:
        routing = job.adapter_name, (job.tokens, job.cache_salt)
        await self._replicas.call("python.prefill", job, prompt=lambda: routing)

    async def _watch(self) -> None:
        ask = functools.partial(self._replicas.broadcast, "python.check_takes_jobs", timeout=CHECK_TIMEOUT_SECONDS)
        while True:
            try:
                self.is_available = None in await ask()
            except TimeoutError:
                pass  # A replica may only be busy, so the last verdict stands.
            except (UnavailableError, RayError, RayServeException):
                self.is_available = False
            await asyncio.sleep(CHECK_SECONDS)
