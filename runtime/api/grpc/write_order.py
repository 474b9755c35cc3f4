"""Lets streams write one at a time, so that they do not keep new calls out.

grpc.aio finishes about one write in a turn of the loop, and takes in one new call each time it has worked through the
writes before it. If a step's 500 pieces were all written at once, about 20 calls a second would get in.
"""

import asyncio
from collections import deque


class Turns:
    """For one loop. No one holds a turn, so a client that stops reading delays no other."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()

    def wait(self) -> "asyncio.Future[None]":
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._give, loop)
        self._waiting.append(turn := loop.create_future())
        return turn

    def _give(self, loop: asyncio.AbstractEventLoop) -> None:
        if not (turn := self._waiting.popleft()).cancelled():
            turn.set_result(None)
        if self._waiting:
            loop.call_soon(loop.call_soon, self._give, loop)  # every other turn, so that a backlog shrinks
