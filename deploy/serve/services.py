"""The gateway's HTTP and gRPC services, which pass each call on to the replicas."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from vattn.deploy.serve.replica_client import ReplicaClient
from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.calls.adapter import requested_model
from vattn.runtime.api.calls.validation import parse_json
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.grpc.pooling import PoolingMessage
from vattn.runtime.api.grpc.requests import read_prompt
from vattn.runtime.api.routes import CALL_ROUTES
from vattn.runtime.engine.held_requests import PauseMode
from vattn.runtime.engine.routing import SaltedPrompt
from vattn.runtime.errors import UnavailableError
from vattn.runtime.multimodel.reports import SharingReport
from vattn.runtime.prompts import normalize_prompt
from vattn.runtime.sampling_params import checked_text
from vattn.runtime.scheduling.stats import Stats

HEALTH_TIMEOUT_SECONDS = 2


class RemoteHttp:
    """Implements `HttpService` by calling the `LocalService` of the replicas."""

    def __init__(self, replicas: ReplicaClient, gate: Gate) -> None:
        self._replicas, self._gate = replicas, gate
        self._not_ready_reason = None if replicas.scales_to_zero else "No replica is running."

    async def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        def first_prompt() -> tuple[str | None, SaltedPrompt]:
            fields = dict(parse_json(body))
            prompt = CALL_ROUTES[path].body.prompt_for_routing(fields)
            salt = checked_text("cache_salt", fields.get("cache_salt") or "")
            return requested_model(fields), (normalize_prompt(prompt, None)[0], salt)

        call = self._replicas.stream(
            "http.answer",
            path,
            body,
            request_id,
            prompt=first_prompt if path in CALL_ROUTES else None,
            num_bytes=len(body),
        )
        with self._gate.enter() if path in CALL_ROUTES else contextlib.nullcontext():
            async with contextlib.aclosing(call) as stream:
                async for items in stream:
                    yield "".join(items)

    async def check_health(self) -> None:
        """Raise unless at least one replica is ready."""
        # After a timeout the last verdict stands. A timeout means that a replica is busy, or that it is stuck and will
        # be replaced, or that none has started yet.
        with contextlib.suppress(TimeoutError):
            try:
                errors = await self._replicas.broadcast("http.check_health", timeout=HEALTH_TIMEOUT_SECONDS)
            except UnavailableError as error:
                errors = [error]
            self._not_ready_reason = str(errors[0]) if errors and all(errors) else None
        if self._not_ready_reason:
            raise UnavailableError(self._not_ready_reason)

    async def check_live(self) -> None:
        """Always succeed: the gateway is answering, and Serve itself replaces a replica that has failed."""

    async def stats(self) -> dict[str, Stats]:
        return await self._by_engine("http.stats")

    async def status(self) -> dict[str, Any]:
        return await self._by_engine("http.status")

    async def sharing(self) -> list[SharingReport] | None:
        if not self._replicas.has_several_models:
            return None
        with contextlib.suppress(UnavailableError):
            found = [each for each in await self._replicas.broadcast("http.sharing") if isinstance(each, list)]
            return [report for each in found for report in each]
        return []

    async def _by_engine(self, method: str) -> dict[str, Any]:
        with contextlib.suppress(UnavailableError):
            found = [each for each in await self._replicas.broadcast(method) if isinstance(each, dict)]
            return {name: value for each in found for name, value in each.items()}
        return {}

    async def reset_prefix_cache(self, model: str | None) -> None:
        await self._replicas.broadcast_or_raise("http.reset_prefix_cache", model)

    async def sleep(self, model: str | None, level: int | None, mode: PauseMode) -> None:
        await self._replicas.broadcast_or_raise("http.sleep", model, level, mode)

    async def wake_up(self, model: str | None, tags: Sequence[str] | None) -> None:
        await self._replicas.broadcast_or_raise("http.wake_up", model, tags)

    async def is_sleeping(self, model: str | None) -> bool:
        return any(await self._replicas.broadcast_or_raise("http.is_sleeping", model))

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        await self._replicas.broadcast_or_raise("http.pause", mode, clear_cache)

    async def resume(self) -> None:
        await self._replicas.broadcast_or_raise("http.resume")

    async def is_paused(self) -> bool:
        return any(await self._replicas.broadcast_or_raise("http.is_paused"))

    async def world_size(self, model: str | None, include_dp: bool) -> int:
        sizes = await self._replicas.broadcast_or_raise("http.world_size", model, include_dp)
        return int(sum(sizes) if include_dp else max(sizes, default=0))


class RemoteGrpc:
    """Has the methods of `InferenceService`, and calls that service on the replicas."""

    def __init__(self, replicas: ReplicaClient, gate: Gate) -> None:
        self._replicas, self._gate = replicas, gate

    async def generate(self, request: pb.GenerateRequest) -> Any:
        with self._gate.enter():
            return await self._replicas.call(
                "grpc.generate", request, prompt=lambda: _first_prompt(request), num_bytes=request.ByteSize()
            )

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        call = self._replicas.stream(
            "grpc.generate_stream", request, prompt=lambda: _first_prompt(request), num_bytes=request.ByteSize()
        )
        accepted = False
        with self._gate.enter():
            async with contextlib.aclosing(call) as stream:
                async for items in stream:
                    if (
                        not accepted
                    ):  # the first response has only the prompts' fields, and only says that the call was accepted
                        yield items[0]
                        accepted, items = True, items[1:]
                    if items:
                        yield pb.GenerateResponse(results=[result for each in items for result in each.results])

    async def pool(self, request: PoolingMessage) -> Any:
        with self._gate.enter():
            return await self._replicas.call("grpc.pool", request, prompt=self._replicas.by_model(request.model))

    async def abort(self, request: pb.AbortRequest) -> pb.AbortResponse:
        results = await self._replicas.broadcast("grpc.abort", request)
        return pb.AbortResponse(aborted=sum(each.aborted for each in results if not isinstance(each, Exception)))

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.ResetPrefixCacheResponse:
        await self._replicas.broadcast_or_raise("grpc.reset_prefix_cache", request)
        return pb.ResetPrefixCacheResponse()

    def __getattr__(self, method: str) -> Any:
        """Send every other method to one replica, since any of them can answer it."""
        return lambda request: self._replicas.call(f"grpc.{method}", request)


def _first_prompt(request: pb.GenerateRequest) -> tuple[str, SaltedPrompt]:
    first = request.prompts[0]
    params = (first if first.HasField("sampling_params") else request).sampling_params
    return params.lora_name or request.model, (read_prompt(first), params.cache_salt)
