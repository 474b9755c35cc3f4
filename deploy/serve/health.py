"""gRPC's standard health service, through Serve's proxy. It says what the HTTP routes do, and asks for no key."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from vattn.runtime.api.grpc.server import LIVENESS, SERVICE_NAME
from vattn.runtime.api.http.service import HttpService
from vattn.runtime.errors import EngineError

WATCH_SECONDS = 1


class Health:
    """A Serve deployment inherits from this."""

    _checked: HttpService

    async def Check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in ("", SERVICE_NAME, LIVENESS):
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        try:
            await (self._checked.check_live() if request.service == LIVENESS else self._checked.check_health())
        except EngineError:
            return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
        return HealthCheckResponse(status=HealthCheckResponse.SERVING)

    async def Watch(self, request: HealthCheckRequest) -> AsyncGenerator[HealthCheckResponse, None]:
        told: Any = None
        while True:
            if (now := await self.Check(request)) != told:
                yield (told := now)
            await asyncio.sleep(WATCH_SECONDS)
