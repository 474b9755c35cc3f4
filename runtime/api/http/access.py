"""Counts HTTP requests, and writes the access log.

Neither holds any text of a client's. A request is described by the route that it matched, not by its path, and an
unknown method is "other". So the log has no prompt, query string or key, and the number of series is bounded.
"""

import logging
import time
from collections import Counter
from collections.abc import Awaitable
from http import HTTPMethod
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vattn.runtime.config import HttpSettings

log = logging.getLogger(__name__)

NO_ROUTE = "none"  # as in vLLM's metrics
CLIENT_LEFT = 499  # nginx's status for a client that hung up before it got one


class Outcome(NamedTuple):
    method: str
    route: str
    status: int


class AccessMiddleware:
    """A request is counted when its status is sent, and logged when its response has ended."""

    def __init__(self, app: ASGIApp, counts: Counter[Outcome], settings: HttpSettings) -> None:
        self._app, self._counts, self._writes_log = app, counts, settings.writes_access_log
        self._quiet_routes = {each.strip() for each in (settings.disable_access_log_for_endpoints or "").split(",")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.monotonic()
        outcome: Outcome | None = None

        def count_and_send(message: Message) -> Awaitable[None]:  # No coroutine, since it runs for every event.
            nonlocal outcome
            if outcome is None:
                outcome = self._count(scope, message["status"])
            return send(message)

        try:
            await self._app(scope, receive, count_and_send)
        except Exception:
            outcome = outcome or self._count(scope, 500)  # Starlette sends this status from outside any middleware.
            raise
        finally:
            outcome = outcome or self._count(scope, CLIENT_LEFT)
            if self._writes_log and outcome.route not in self._quiet_routes:
                host = (scope.get("client") or ["-"])[0]
                log.info("%s %s %s %d %.3f s", host, *outcome, time.monotonic() - start)

    def _count(self, scope: Scope, status: int) -> Outcome:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        outcome = Outcome(method, getattr(scope.get("route"), "path_format", NO_ROUTE), status)
        self._counts[outcome] += 1
        return outcome
