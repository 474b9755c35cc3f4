"""A replica of the `Engine` deployment: an engine for each model, with its workers. Only the gateway calls it."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from ray import serve

from vattn.deploy.serve.replica_client import ReplicaFullError, ReplicaLacksModelError
from vattn.deploy.serve.settings import SeveralModels
from vattn.deploy.serve.stream_buffer import StreamBuffer
from vattn.runtime.api.common.directory import ModelDirectory, ModelNames, ServedModel
from vattn.runtime.api.common.garbage_collection import shorten_collections
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.grpc.service import InferenceService
from vattn.runtime.api.http.service import LocalService
from vattn.runtime.config import EngineConfig, ServerLimits
from vattn.runtime.errors import OverloadedError, VattnError
from vattn.runtime.frontend.async_llm import AsyncLLM
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.lora.names import adapter_name
from vattn.runtime.multimodel.model_set import ModelFailedError, ModelSet, OneModel
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Adapters, Params
from vattn.runtime.sampling_params import SamplingParams

# Ray needs far more time for a message than the engine needs for a token. So a replica limits the messages of all its
# streams together, and a message carries all the tokens that have come since the last one.
MESSAGES_PER_SECOND = 500
MAX_MESSAGE_INTERVAL_SECONDS = 0.5


class _LoadedLLM(AsyncLLM):
    """`AsyncLLM`'s methods, for a model that is already loaded."""

    def __init__(self, model: ServedModel) -> None:
        self._frontend, self._model = model.frontend, model

    def _params(self, params: Params, lora_request: Adapters) -> Any:
        """As over gRPC, a caller's adapter counts only by its name, so no caller can make a replica read a path."""

        def with_named_adapter(each: SamplingParams) -> SamplingParams:
            adapter = self._model.adapter_for(adapter_name(each))
            return replace(each, lora_request=adapter) if adapter else each

        given = super()._params(params, lora_request)
        return with_named_adapter(given) if isinstance(given, SamplingParams) else [*map(with_named_adapter, given)]


class Replica:
    """Runs the method that a call names as "service.method", such as "grpc.generate".

    A `VattnError` is returned as a value, because Serve would log a raised one and wrap it in its own type.
    """

    label_prefix = ""  # of its engines' labels in the metrics

    def __init__(
        self, settings: dict[str, Any] | SeveralModels, model_names: Sequence[str], limits: ServerLimits
    ) -> None:
        """`settings` are those of several models, or else the keywords of the one that has `model_names`."""
        names: ModelNames = model_names
        if isinstance(settings, SeveralModels):
            from vattn.runtime.multimodel.loading import load_models  # It loads transformers' models.

            models: ModelSet = load_models(*settings)
            names = [each.names for each in settings.specs]
        else:
            models = OneModel(self._open_frontend(EngineConfig.of(**settings)))
        # The gateway limits only the number of calls. Their prompts and choices are counted here.
        gate = Gate(limits).open(models)
        self._models, self._frontend = models, gate.frontend
        self._directory = ModelDirectory(names, lambda: models.frontends)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._services = {
            "http": LocalService(names, gate, self.label_prefix + self._id),
            "grpc": InferenceService(names, gate),
            "python": self,
        }
        self._num_streams = 0
        self._calls = weakref.WeakValueDictionary[str, asyncio.Task[Any]]()  # by call_id
        shorten_collections()

    async def call(self, name: str, *args: Any, call_id: str = "", **hints: Any) -> Any:
        """Return the method's result. `cancel_calls` finds the call by `call_id`. Only the router reads `hints`."""
        if call_id and (task := asyncio.current_task()):
            self._calls[call_id] = task
        try:
            return await self._method(name)(*args)
        except VattnError as error:
            return self._for_gateway(error)

    async def call_stream(self, name: str, *args: Any, call_id: str, **hints: Any) -> AsyncGenerator[list[Any], None]:
        """Yield lists of the items that the method yields, each list as one Ray message."""
        buffer = StreamBuffer()

        async def collect() -> None:
            try:
                async with contextlib.aclosing(self._method(name)(*args)) as items:
                    async for item in items:
                        await buffer.put(item)
            except VattnError as error:
                await buffer.put(self._for_gateway(error))

        self._calls[call_id] = collector = asyncio.create_task(collect())
        collector.add_done_callback(lambda _: buffer.close())
        self._num_streams += 1
        try:
            while message := await buffer.take():
                yield message
                await buffer.wait_until_full(timeout=self._message_interval())
            collector.result()
        finally:
            self._num_streams -= 1
            collector.cancel()

    async def cancel_calls(self, call_ids: list[str]) -> None:
        """Cancel the named calls. Those that do not run on this replica are ignored."""
        for call_id in call_ids:
            if task := self._calls.get(call_id):
                task.cancel()

    async def generate(self, prompts: Any, params: Params, model: str | None = None) -> list[RequestOutput]:
        async with self._awake(model) as llm:
            return await llm.generate(prompts, params)

    async def stream(
        self, prompt: Any, params: SamplingParams, model: str | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        async with self._awake(model) as llm, contextlib.aclosing(llm.stream(prompt, params)) as pieces:
            async for piece in pieces:
                yield piece

    async def pool(self, task: PoolingTask, model: str | None) -> list[Any]:
        async with self._awake(model) as llm:
            return await llm._pool(task)

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here. So it does not raise while any engine runs or restarts workers."""
        if error := self._models.error:
            raise RuntimeError(str(error))

    def close(self) -> None:
        self._models.close()

    def __del__(self) -> None:
        if hasattr(self, "_models"):
            self.close()

    def _open_frontend(self, config: EngineConfig) -> Frontend:
        return Frontend(config)

    @contextlib.asynccontextmanager
    async def _awake(self, name: str | None) -> AsyncIterator[_LoadedLLM]:
        model = self._directory.resolve(name)
        async with self._models.hold(model.number):
            yield _LoadedLLM(model)

    def _method(self, name: str) -> Any:
        service, method = name.split(".")
        return getattr(self._services[service], method)

    def _for_gateway(self, error: VattnError) -> VattnError:
        """Add this replica's id to a refusal, so that the gateway can try another replica."""
        if isinstance(error, OverloadedError | ModelFailedError):
            error = (ReplicaFullError if isinstance(error, OverloadedError) else ReplicaLacksModelError)(str(error))
            error.replica_id = self._id
        return error

    def _message_interval(self) -> float:
        return min(self._num_streams / MESSAGES_PER_SECOND, MAX_MESSAGE_INTERVAL_SECONDS)
