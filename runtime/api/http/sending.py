"""Sends a response to its client piece by piece, and stops the work if the client disconnects."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from vattn.runtime.api.calls.adapter import ErrorFormat
from vattn.runtime.api.calls.json_parts import PIECE_CHARACTERS
from vattn.runtime.api.common.error_reports import report_of
from vattn.runtime.errors import VattnError

log = logging.getLogger(__name__)

JSON_HEADERS = [(b"content-type", b"application/json")]
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without it, nginx would buffer the events.
]


class PiecewiseResponse(Response):
    """Sends what `HttpService.answer` yields. The status waits for the first piece, so an early error gets its own."""

    def __init__(self, pieces: AsyncGenerator[str, None], errors: ErrorFormat) -> None:
        super().__init__()
        self._pieces, self._errors = pieces, errors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(self._send(scope, receive, send)), asyncio.create_task(wait_for_disconnect())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._pieces) as pieces:
            first = await anext(pieces)
            if not first.startswith("{"):
                await self._send_events(first, send)
            elif (second := await anext(pieces, None)) is None:  # Only a response of one piece has a Content-Length.
                await Response(first, media_type="application/json")(scope, receive, send)
            else:
                await send({"type": "http.response.start", "status": 200, "headers": list(JSON_HEADERS)})
                await self._send_pieces(first + second, send)
                await send({"type": "http.response.body"})

    async def _send_events(self, first: str, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        last = ""
        try:
            await self._send_pieces(first, send)
        except Exception as error:
            if not isinstance(error, VattnError):
                log.exception("A stream failed.")
            last = self._errors.last_events(report_of(error))
        await send({"type": "http.response.body", "body": last.encode()})

    async def _send_pieces(self, first: str, send: Send) -> None:
        await send({"type": "http.response.body", "body": first.encode(), "more_body": True})
        async for piece in self._pieces:
            await send({"type": "http.response.body", "body": piece.encode(), "more_body": True})
            if len(piece) >= PIECE_CHARACTERS:  # `send` lets other tasks run only when the client is slow.
                await asyncio.sleep(0)
