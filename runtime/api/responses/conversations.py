"""What /v1/responses needs beyond one call: continuing a stored conversation, storing a response, and GET and DELETE.

This runs with the HTTP routes. Under Ray Serve that is in the gateway, so the replicas may come and go.
"""

import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from vattn.runtime.api.calls.json_parts import PIECE_CHARACTERS
from vattn.runtime.api.calls.validation import parse_json
from vattn.runtime.api.common.error_reports import report_of
from vattn.runtime.api.common.limits import check_nesting
from vattn.runtime.api.openai.errors import error_json
from vattn.runtime.api.responses import wire
from vattn.runtime.api.responses.body import PATH
from vattn.runtime.api.responses.input_items import as_items
from vattn.runtime.api.responses.store import ResponseStore, StoredResponse
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError, TooLargeError, VattnError
from vattn.runtime.thread_offload import run_in_thread_if_large

log = logging.getLogger(__name__)

Answer = Callable[[str, bytes, str | None], AsyncGenerator[str, None]]  # `HttpService.answer`


class PreviousResponseNotFoundError(InvalidRequestError):
    code = "previous_response_not_found"


class _Turn(NamedTuple):
    """What the store needs to know of a request."""

    previous_id: str | None
    input_items: str | None  # As JSON. None if the response is not to be stored.


class Conversations:
    def __init__(self, answer: Answer, limits: ServerLimits) -> None:
        self._answer, self._limits, self._store = answer, limits, ResponseStore(limits)

    def add_routes(self, router: APIRouter) -> None:
        router.add_api_route(PATH + "/{response_id}", self._retrieve, methods=["GET"])
        router.add_api_route(PATH + "/{response_id}", self._delete, methods=["DELETE"])

    async def answer(self, path: str, body: bytes, request_id: str | None) -> AsyncGenerator[str, None]:
        """Like `HttpService.answer`. A response is stored before its end is sent, so the client can name it at once."""
        turn = await run_in_thread_if_large("parse", len(body), lambda: self._read_turn(body))
        earlier = self._earlier_items(turn.previous_id, len(body)) if turn.previous_id else ""
        if turn.previous_id:
            size = len(body) + len(earlier)
            body = await run_in_thread_if_large("parse", size, lambda: _with_previous_items(body, earlier))
        first_events, num_events, held = "", 0, list[str]()
        try:
            async with contextlib.aclosing(self._answer(path, body, request_id)) as pieces:
                async for piece in pieces:
                    if held or piece.startswith("{"):
                        held.append(piece)
                        continue
                    if last_event := wire.LAST_EVENT.search(piece):
                        piece, held = piece[: last_event.start()], [piece[last_event.start() :]]
                    first_events, num_events = first_events or piece, num_events + piece.count(wire.EVENT_END)
                    if piece:
                        yield piece
        except Exception as error:
            if not first_events:  # Nothing has been sent, so the error gets its HTTP status.
                raise
            if not isinstance(error, VattnError):
                log.exception("A stream failed.")
            yield wire.failure_events(first_events, num_events, report_of(error))
            return
        ending = "".join(held)
        if (input_items := turn.input_items) is not None:
            size = len(earlier) + len(input_items) + len(ending)
            entry = await run_in_thread_if_large("output", size, lambda: _entry(earlier, input_items, ending))
            self._store.add(wire.id_of(entry.response), entry)
        for start in range(0, len(ending), PIECE_CHARACTERS):
            yield ending[start : start + PIECE_CHARACTERS]

    def _read_turn(self, body: bytes) -> _Turn:
        """Fields of the wrong type are passed over here. The route then says what is wrong with them."""
        fields = parse_json(body)
        if not isinstance(fields, dict):
            return _Turn(None, None)
        previous_id, items, encoded = fields.get("previous_response_id"), as_items(fields.get("input")), None
        if fields.get("store") is not False and self._limits.max_stored_responses and isinstance(items, list):
            check_nesting(self._limits, "The body's JSON", items)
            encoded = wire.encode_sent("input", items)
        return _Turn(previous_id if isinstance(previous_id, str) else None, encoded)

    def _earlier_items(self, response_id: str, body_size: int) -> str:
        if not (entry := self._store.get(response_id)):
            raise PreviousResponseNotFoundError(self._store.why_missing(response_id))
        if body_size + len(entry.items) > int(self._limits.max_body_size):
            raise TooLargeError(
                f"With the conversation that it continues, the request has over {self._limits.max_body_size} bytes. "
                "See --max-body-size."
            )
        return entry.items

    async def _retrieve(self, response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise InvalidRequestError("A stored response cannot be streamed again. Leave stream out.")
        if not (entry := self._store.get(response_id)):
            return self._not_found(response_id)
        return Response(entry.response, media_type="application/json")

    async def _delete(self, response_id: str) -> Response:
        if not self._store.delete(response_id):
            return self._not_found(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    def _not_found(self, response_id: str) -> Response:
        return JSONResponse(error_json(404, self._store.why_missing(response_id), "response_not_found"), 404)


def _with_previous_items(body: bytes, items: str) -> bytes:
    """Add a last field to the body, which is far quicker than encoding it again. Of two equal keys, the last counts."""
    fields = body.decode(json.detect_encoding(body), "surrogatepass").rstrip().removesuffix("}")
    return f'{fields},"previous_items":[{items}]}}'.encode(errors="surrogatepass")


def _entry(earlier_items: str, input_items: str, ending: str) -> StoredResponse:
    """`ending` is a whole response, or the last event of a stream."""
    response = ending if ending.startswith("{") else wire.response_in(ending)
    return StoredResponse(response, ",".join(filter(None, [earlier_items, input_items, wire.output_of(response)])))
