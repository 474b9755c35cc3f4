"""Lets gRPC streams write one at a time, so that their writes do not keep new calls out.

grpc.aio finishes about one write in each iteration of the event loop, and accepts a new call only when it has worked
through the writes that were queued before it. If a step's 500 pieces were all written at once, only about 20 calls a
second would get in.
"""

import asyncio
from collections import deque


class WriteQueue:
    """For one event loop. It only spaces out the starts of writes, so a client that stops reading delays no other."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()

    def wait(self) -> "asyncio.Future[None]":
        """The future is done when the caller may write."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._release_next, loop)
        self._waiting.append(waiter := loop.create_future())
        return waiter

    def _release_next(self, loop: asyncio.AbstractEventLoop) -> None:
        if not (waiter := self._waiting.popleft()).cancelled():
            waiter.set_result(None)
        if self._waiting:  # Skip one iteration of the loop, so that gRPC's own backlog shrinks.
            loop.call_soon(loop.call_soon, self._release_next, loop)
