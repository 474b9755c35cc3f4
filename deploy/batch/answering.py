"""Runs the entries of a batch job on one engine, and turns each response into an output row."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Sequence

from vattn.deploy.batch.entries import Entry
from vattn.deploy.batch.rows import Row, answer_row, error_row
from vattn.runtime.api.calls.adapter import CallContext
from vattn.runtime.api.calls.call import Call
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.response import Response
from vattn.runtime.api.calls.validation import parse_json
from vattn.runtime.api.common.directory import ModelDirectory
from vattn.runtime.api.openai.errors import error_body
from vattn.runtime.api.routes import CALL_ROUTES
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import EngineError, InvalidRequestError, VattnError
from vattn.runtime.frontend.processor import Frontend

log = logging.getLogger(__name__)

RETRY_DELAYS = (1, 4, 16)  # seconds before each retry of a line that met a fault of the machine, such as an OSError


class Answerer:
    def __init__(self, config: EngineConfig, model_names: Sequence[str], job_id: str) -> None:
        frontend = Frontend(config)
        self._frontend, self._directory, self._job_id = (
            frontend,
            ModelDirectory(model_names, lambda: [frontend]),
            job_id,
        )
        # The entries to keep in flight. It is twice what runs at once, so that the engine's queue is never empty.
        self.capacity = 2 * self._frontend.engine.limits.max_num_seqs

    async def answer(self, entry: Entry) -> Row:
        """Return the entry's row, which is an error row if the line is at fault.

        If the engine or its machine fails, raise `EngineError` instead, because a line with a row is never run again.
        """
        delays = list(RETRY_DELAYS)
        while True:
            try:
                return answer_row(self._job_id, entry, await self._response(entry))
            except Exception as error:
                if stopped := self._frontend.engine.error:
                    raise EngineError(str(stopped)) from None
                if not isinstance(error, EngineError | OSError | MemoryError):
                    if not isinstance(error, VattnError):
                        log.exception("Line %d failed.", entry.line)
                    return error_row(self._job_id, entry, *error_body(error))
                if not delays:
                    raise EngineError(f"Line {entry.line} could not be run: {str(error) or 'out of memory'}") from error
            await asyncio.sleep(delays.pop(0))

    def close(self) -> None:
        self._frontend.close()

    async def _response(self, entry: Entry) -> Json:
        body, seed = parse_json(entry.body), self._frontend.config.seed
        if seed is not None and body.get("seed") is None:
            # The engine's own series of seeds would start over at each resume, and be the same in every engine.
            body["seed"] = int.from_bytes(hashlib.sha256(f"{seed} {entry.line}".encode()).digest()[:8])
        model, checked = CALL_ROUTES[entry.url].read(body, self._directory)
        request, writer = checked.adapt(CallContext(model.frontend, model.name, lora_request=model.adapter))
        if request.stream:
            raise InvalidRequestError("A batch job does not stream. Leave stream out.")
        response = Response(Call(self._frontend, request), writer)
        async for _ in response.run():
            pass
        if response.faults:  # One failed choice makes the whole row an error.
            raise response.faults[0]
        return dict(json.loads("".join(response.end())))
