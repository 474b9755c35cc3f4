"""Keeps a burst of large requests from filling the event loop.

Each pass of the loop serves every call that is ready, and a call needs about ten passes. With hundreds of large
requests, each pass would be long. Worse, a loop that never sleeps retakes the GIL before the engine's thread has woken
up for it. So large requests take turns, and small ones go ahead at once.
"""

import asyncio

TURN_SECONDS = 0.002  # That is 500 long prompts a second, which is more than an engine can prefill.


class Turns:
    """For one asyncio loop. A turn ends by itself, so a client that stalls in its own delays nobody."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        await self._lock.acquire()
        asyncio.get_running_loop().call_later(TURN_SECONDS, self._lock.release)
