"""The HTTP and gRPC services, with their work done by the replicas."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from vattn.deploy.serve.engines import Engines
from vattn.deploy.serve.prefixes import Salted
from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.grpc.requests import read_prompt
from vattn.runtime.api.openai.api import CALLS
from vattn.runtime.api.openai.body import parse_json
from vattn.runtime.errors import UnavailableError
from vattn.runtime.prompts import Chat, normalize_prompt
from vattn.runtime.sampling_params import checked_text
from vattn.runtime.scheduling.stats import Stats

HEALTH_SECONDS = 2


class RemoteHttp:
    """An `HttpService`."""

    def __init__(self, engines: Engines, gate: Gate) -> None:
        self._engines, self._gate = engines, gate
        self._not_ready = None if engines.may_be_none else "No replica is running."

    async def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        def first_prompt() -> Salted:
            fields = dict(parse_json(body))
            prompt = Chat(messages) if (messages := fields.get("messages")) else fields["prompt"]
            if isinstance(prompt, list) and isinstance(prompt[0], str | list):
                prompt = prompt[0]
            return normalize_prompt(prompt, None)[0], checked_text("cache_salt", fields.get("cache_salt") or "")

        call = self._engines.stream(
            "http.answer", path, body, request_id, prompt=first_prompt if path in CALLS else None
        )
        with self._gate.enter() if path in CALLS else contextlib.nullcontext():
            async with contextlib.aclosing(call) as batches:
                async for batch in batches:
                    yield "".join(batch)

    async def check_health(self) -> None:
        """Ready while any replica is."""
        # Without an answer, the last one stands. One is busy, or is stuck and will be replaced, or none has come up.
        with contextlib.suppress(TimeoutError):
            try:
                errors = await self._engines.each("http.check_health", timeout=HEALTH_SECONDS)
            except UnavailableError as error:
                errors = [error]
            self._not_ready = str(errors[0]) if errors and all(errors) else None
        if self._not_ready:
            raise UnavailableError(self._not_ready)

    async def check_live(self) -> None:
        """The gateway answers, and Serve itself replaces a replica that has failed."""

    async def stats(self) -> dict[str, Stats]:
        return await self._by_engine("http.stats")

    async def status(self) -> dict[str, Any]:
        return await self._by_engine("http.status")

    async def _by_engine(self, method: str) -> dict[str, Any]:
        with contextlib.suppress(UnavailableError):
            found = [each for each in await self._engines.each(method) if isinstance(each, dict)]
            return {name: value for each in found for name, value in each.items()}
        return {}

    async def reset_prefix_cache(self) -> None:
        await self._engines.all("http.reset_prefix_cache")

    async def sleep(self) -> None:
        await self._engines.all("http.sleep")

    async def wake_up(self) -> None:
        await self._engines.all("http.wake_up")

    async def is_sleeping(self) -> bool:
        return any(await self._engines.all("http.is_sleeping"))


class RemoteGrpc:
    """Stands in for `InferenceService`."""

    def __init__(self, engines: Engines, gate: Gate) -> None:
        self._engines, self._gate = engines, gate

    async def generate(self, request: pb.GenerateRequest) -> Any:
        with self._gate.enter():
            return await self._engines.call("grpc.generate", request, prompt=lambda: _first_prompt(request))

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        call = self._engines.stream("grpc.generate_stream", request, prompt=lambda: _first_prompt(request))
        accepted = False
        with self._gate.enter():
            async with contextlib.aclosing(call) as batches:
                async for batch in batches:
                    if not accepted:  # the first message says only that
                        yield batch[0]
                        accepted, batch = True, batch[1:]
                    if batch:
                        yield pb.GenerateResponse(results=[result for each in batch for result in each.results])

    async def abort(self, request: pb.AbortRequest) -> pb.AbortResponse:
        found = [each for each in await self._engines.each("grpc.abort", request) if not isinstance(each, Exception)]
        return pb.AbortResponse(aborted=sum(each.aborted for each in found))

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.ResetPrefixCacheResponse:
        await self._engines.all("grpc.reset_prefix_cache", request)
        return pb.ResetPrefixCacheResponse()

    def __getattr__(self, method: str) -> Any:
        """Any replica can answer the other calls."""
        return lambda request: self._engines.call(f"grpc.{method}", request)


def _first_prompt(request: pb.GenerateRequest) -> Salted:
    first = request.prompts[0]
    return read_prompt(first), (first if first.HasField("sampling_params") else request).sampling_params.cache_salt
