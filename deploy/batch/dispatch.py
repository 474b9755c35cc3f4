"""Keeps the engines supplied with entries, in bounded memory, and saves each row as soon as it is finished."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from typing import Protocol

from vattn.deploy.batch.entries import Entry
from vattn.deploy.batch.output import Output
from vattn.deploy.batch.progress import Progress
from vattn.deploy.batch.rows import Row, invalid_entry_row
from vattn.runtime.errors import EngineError

log = logging.getLogger(__name__)

MAX_RUNNING_BYTES = 64 * 2**20  # for each engine: the size of the request bodies that it has been given
MAX_PENDING_ROWS = 250_000  # rows that wait on the disk for an earlier line; each takes about 200 bytes of memory
TICK_SECONDS = 1.0


class AnsweringEngine(Protocol):
    """An `Answerer`, in this process or in a Ray actor."""

    capacity: int  # how many entries it should be given at once

    async def answer(self, entry: Entry) -> Row: ...


class Dispatcher:
    def __init__(self, engines: Sequence[AnsweringEngine], output: Output, progress: Progress) -> None:
        self._loads = dict.fromkeys(engines, 0)  # for each engine that still works, the number of its entries
        self._output, self._progress = output, progress
        self._running: dict[asyncio.Task[Row], int] = {}  # with the size of each one's request body
        self._running_bytes = 0
        self._finished: list[asyncio.Task[Row]] = []
        self._has_finished = asyncio.Event()
        self._error: BaseException | None = None

    async def run(self, entries: Iterable[Entry]) -> None:
        """Answer `entries`, which come from `Output.unanswered`.

        If one cannot be answered, no more are started. The running ones finish and are saved before this raises.
        """
        try:
            for entry in entries:
                while self._running and self._is_full():
                    await self._wait_and_save()
                if self._error:
                    break
                task = asyncio.create_task(self._answer(entry))
                task.add_done_callback(self._on_finished)
                self._running[task] = len(entry.body)
                self._running_bytes += len(entry.body)
            while self._running:
                await self._wait_and_save()
            if self._error:
                raise self._error
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    def _is_full(self) -> bool:
        return (
            len(self._running) >= sum(engine.capacity for engine in self._loads)
            or self._running_bytes >= MAX_RUNNING_BYTES * len(self._loads)
            or self._output.pending_rows >= MAX_PENDING_ROWS
        )

    def _on_finished(self, task: asyncio.Task[Row]) -> None:
        self._finished.append(task)
        self._has_finished.set()

    async def _wait_and_save(self) -> None:
        """Wait for a row or for the next tick, and save the rows that are finished."""
        tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self._has_finished.set)
        try:
            await self._has_finished.wait()
        finally:  # also on Ctrl-C, which cancels the wait
            tick.cancel()
            self._has_finished.clear()
            finished, self._finished = self._finished, []
            for task in finished:
                self._running_bytes -= self._running.pop(task)
                if error := task.exception():
                    self._error = self._error or error
                else:
                    self._output.save(row := task.result())
                    self._progress.add(row.tokens)
        self._output.sync_if_due()
        self._progress.tick()

    async def _answer(self, entry: Entry) -> Row:
        """Give the entry to the least busy engine. If that engine fails, stop using it and try the next."""
        if entry.fault:
            return invalid_entry_row(self._output.job_id, entry)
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
