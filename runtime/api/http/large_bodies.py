"""Keeps a burst of large requests from filling the event loop.

Each pass of the loop serves every connection that is ready, and a call needs about ten passes. With hundreds of
uploads, each pass would be long. So large requests take turns: in each pass only one of them starts or reads a chunk.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vattn.runtime.thread_offload import SIZE_CLASS_BYTES


class LargeBodiesTakeTurns:
    """ASGI middleware. No turn is held while a request waits for its client, so a slow upload delays nobody."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turn = app, asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _may_be_large(dict(scope.get("headers", ()))):
            return await self._app(scope, receive, send)

        async def receive_in_turn() -> Message:
            message = await receive()
            if message.get("more_body"):
                await self._wait_for_turn()
            return message

        await self._wait_for_turn()
        await self._app(scope, receive_in_turn, send)

    async def _wait_for_turn(self) -> None:
        async with self._turn:
            await asyncio.sleep(0)


def _may_be_large(headers: dict[bytes, bytes]) -> bool:
    length = headers.get(b"content-length", b"")
    return int(length) > SIZE_CLASS_BYTES[0] if length.isdigit() else b"transfer-encoding" in headers
