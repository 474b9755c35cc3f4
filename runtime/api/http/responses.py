"""Sends an answer to its client, and drops the work if the client hangs up."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from vattn.runtime.api.openai.call import DONE, to_json
from vattn.runtime.api.openai.errors import error_body
from vattn.runtime.errors import VattnError

log = logging.getLogger(__name__)

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Reply(Response):
    """The status waits for the first part of the answer, so that an error until then has a status of its own."""

    def __init__(self, answer: AsyncGenerator[str, None]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        sending, listening = asyncio.create_task(self._send(scope, receive, send)), asyncio.create_task(hang_up())
        try:
            done, _ = await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            listening.cancel()
        for task in done:
            task.result()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._answer) as parts:
            first = await anext(parts)
            if first.startswith("data:"):
                await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
                await _stream(first, parts, send)
            else:
                await anext(parts, None)  # its end, so that nothing takes it for aborted
                await Response(first, media_type="application/json")(scope, receive, send)


async def _stream(first: str, rest: AsyncGenerator[str, None], send: Send) -> None:
    await send({"type": "http.response.body", "body": first.encode(), "more_body": True})
    last = ""
    try:
        async for events in rest:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
    except Exception as error:
        if not isinstance(error, VattnError):
            log.exception("A stream failed.")
        last = f"data: {to_json(error_body(error)[1])}\n\n{DONE}"
    await send({"type": "http.response.body", "body": last.encode()})
