"""What the HTTP server needs to know of a route that changes a model."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from vattn.runtime.api.calls.json_parts import Json

# It takes the request's body and the `model` of its query string, and returns JSON or plain text.
UpdateHandler = Callable[[bytes, str | None], Awaitable[Json | str]]


class UpdateRoute(NamedTuple):
    method: str
    path: str
    handler: UpdateHandler
    on_refusal: Callable[[str], Awaitable[None]] | None = None  # It gets the cause of any failure of a request.
