"""Keeps a burst of large requests from filling the event loop.

Each pass of the loop serves every call that is ready, and a call needs about ten passes. With hundreds of large
requests, each pass would be long. Worse, a loop that never sleeps retakes the GIL before the engine's thread has woken
up for it. So large requests take turns, and small ones go ahead at once.
"""

import asyncio

TURN_SECONDS = 0.002  # That is 500 long prompts a second, which is more than an engine can prefill.
LARGE_MESSAGE_BYTES = 6000  # A gRPC message of this size has about 3,000 token ids.
BYTES_PER_TURN = 64 << 10  # A larger message has a longer turn, as an HTTP body has one for each chunk.


class Turns:
    """For one asyncio loop. A turn ends by itself, so a client that stalls in its own delays nobody."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self, seconds: float = TURN_SECONDS) -> None:
        """Return when the caller's turn begins. The next one begins `seconds` later."""
        await self._lock.acquire()
        asyncio.get_running_loop().call_later(seconds, self._end_turn)

    def _end_turn(self) -> None:
        """The timer refers to `self`, so a table of weak references keeps this object until its last turn has ended."""
        self._lock.release()
