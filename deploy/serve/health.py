"""gRPC's standard health service under Serve. It gives the same answers as the HTTP health routes, and needs no key."""

import asyncio
from collections.abc import AsyncGenerator

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from vattn.runtime.api.grpc.server import LIVENESS, SERVICE_NAME
from vattn.runtime.api.http.service import HttpService
from vattn.runtime.errors import EngineError

WATCH_SECONDS = 1


class HealthServicer:
    """Mixin for the gateway, since Serve looks for gRPC methods on the ingress deployment's class."""

    _http_service: HttpService

    async def Check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in ("", SERVICE_NAME, LIVENESS):
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        try:
            await (
                self._http_service.check_live() if request.service == LIVENESS else self._http_service.check_health()
            )
        except EngineError:
            return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
        return HealthCheckResponse(status=HealthCheckResponse.SERVING)

    async def Watch(self, request: HealthCheckRequest) -> AsyncGenerator[HealthCheckResponse, None]:
        last_sent: HealthCheckResponse | None = None
        while True:
            if (current := await self.Check(request)) != last_sent:
                yield (last_sent := current)
            await asyncio.sleep(WATCH_SECONDS)
