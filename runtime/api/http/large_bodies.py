"""ASGI middleware that makes a large request wait for a turn to start, and to read each further chunk of its body."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vattn.runtime.api.common.turns import Turns

LARGE_BODY_BYTES = 2**14  # about 3,000 tokens


class LargeBodiesTakeTurns:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turns = app, Turns()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _may_be_large(dict(scope.get("headers", ()))):
            return await self._app(scope, receive, send)

        async def receive_in_turn() -> Message:
            message = await receive()
            if message.get("more_body"):
                await self._turns.wait()
            return message

        await self._turns.wait()
        await self._app(scope, receive_in_turn, send)


def _may_be_large(headers: dict[bytes, bytes]) -> bool:
    length = headers.get(b"content-length", b"")
    return int(length) > LARGE_BODY_BYTES if length.isdigit() else b"transfer-encoding" in headers
