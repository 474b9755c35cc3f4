"""Keeps the engines fed, and writes their rows in the input's order, in bounded memory."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Protocol

from vattn.deploy.batch.entries import Entry
from vattn.deploy.batch.output import Output
from vattn.deploy.batch.progress import Progress
from vattn.deploy.batch.rows import Row, fault_row
from vattn.runtime.errors import EngineError

log = logging.getLogger(__name__)

RUNNING_BYTES = 64 * 2**20  # of the requests that one engine holds
WAITING_BYTES = 256 * 2**20  # of the rows that are ready before an earlier one is
ROW_OVERHEAD = 1024


class Answers(Protocol):
    capacity: int  # how many entries it should have at once

    async def answer(self, entry: Entry) -> Row: ...


class Dispatcher:
    def __init__(self, engines: Sequence[Answers], output: Output, progress: Progress) -> None:
        self._loads = dict.fromkeys(engines, 0)  # of those that still work
        self._output, self._progress = output, progress
        self._unwritten: deque[asyncio.Task[Row]] = deque()
        self._running = self._running_bytes = self._waiting_bytes = 0
        self._news = asyncio.Event()

    async def run(self, entries: Iterable[Entry]) -> None:
        try:
            for entry in entries:
                while self._is_full():
                    await self._write_what_is_ready()
                self._running += 1
                self._running_bytes += len(entry.body)
                self._unwritten.append(asyncio.create_task(self._row(entry)))
            while self._unwritten:
                await self._write_what_is_ready()
        finally:
            for task in self._unwritten:
                task.cancel()
            await asyncio.gather(*self._unwritten, return_exceptions=True)

    def _is_full(self) -> bool:
        return (
            self._running >= sum(engine.capacity for engine in self._loads)
            or self._running_bytes >= RUNNING_BYTES * len(self._loads)
            or self._waiting_bytes >= WAITING_BYTES
        )

    async def _write_what_is_ready(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._news.wait()
        self._news.clear()
        while self._unwritten and self._unwritten[0].done():
            row = self._unwritten.popleft().result()
            self._output.append(row)
            self._waiting_bytes -= len(row.data) + ROW_OVERHEAD
        self._progress.tick()

    async def _row(self, entry: Entry) -> Row:
        try:
            row = fault_row(self._output.job_id, entry) if entry.fault else await self._answer(entry)
        finally:
            self._news.set()
        self._running -= 1
        self._running_bytes -= len(entry.body)
        self._waiting_bytes += len(row.data) + ROW_OVERHEAD
        self._progress.add(row.tokens)
        return row

    async def _answer(self, entry: Entry) -> Row:
        while True:
            engine = min(self._loads, key=self._loads.__getitem__)
            self._loads[engine] += 1
            try:
                return await engine.answer(entry)
            except EngineError as error:
                if engine in self._loads:
                    if len(self._loads) == 1:
                        raise
                    del self._loads[engine]
                    log.warning("%s Its lines go to the other engines (%d).", error, len(self._loads))
            finally:
                if engine in self._loads:
                    self._loads[engine] -= 1
