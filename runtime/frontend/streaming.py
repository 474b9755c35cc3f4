"""Runs generations from an asyncio loop and yields their output. The servers and `AsyncLLM` are built on this."""

import asyncio
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeVar, TypeVarTuple

from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.scheduling.request import Request
from vattn.runtime.thread_offload import run_in_thread

# Detokenizing or serializing this many tokens and log-probabilities takes a few milliseconds. More work than that
# moves to a thread, because on the loop it would delay every other stream.
MAX_ITEMS_ON_LOOP = 2048
# A thread cannot be cancelled, and what it reads takes about 200 bytes an item. So many choices are read in groups.
MAX_ITEMS_PER_READ = 32768
ITEMS_PER_CHOICE = 8  # A piece of a choice takes as long as this many items, even if it is empty.
ITEM_BYTES = 32

T = TypeVar("T")
Args = TypeVarTuple("Args")


class _LoopNotifier:
    """Runs the engine's callbacks on an asyncio loop. A step's many callbacks wake the loop only once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._callbacks: deque[Callable[[], None]] = deque()
        self._wakeup_pending = False

    def notify(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if not self._wakeup_pending and (loop := self._loop()):
            self._wakeup_pending = True
            with contextlib.suppress(RuntimeError):  # the loop is closed, so no one is listening
                loop.call_soon_threadsafe(self._run_callbacks)

    def _run_callbacks(self) -> None:
        self._wakeup_pending = False
        while self._callbacks:
            self._callbacks.popleft()()


_notifiers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopNotifier] = weakref.WeakKeyDictionary()


def _notifier_for(loop: asyncio.AbstractEventLoop) -> _LoopNotifier:
    return _notifiers.get(loop) or _notifiers.setdefault(loop, _LoopNotifier(loop))


class RequestEnd(asyncio.Future[None]):
    """Is done once a request that nobody streams has finished. It takes the place of the request's listener."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._notifier = _notifier_for(self.get_loop())
        request.notify = self._notify
        if request.finish_reason:  # The engine sets this before it notifies, so the end cannot be missed.
            self._finish()

    def _notify(self) -> None:
        self._notifier.notify(self._finish)

    def _finish(self) -> None:
        if not self.done():
            self.set_result(None)


def count_items(piece: RequestOutput) -> int:
    """The tokens and log-probabilities in a server's piece, as a measure of the time that it takes to serialize."""
    items = len(piece.prompt_scores.tokens.values) if piece.prompt_scores else 0
    for output in piece.outputs:
        items += ITEMS_PER_CHOICE + len(output.token_ids) + (sum(map(len, output.logprobs)) if output.logprobs else 0)
    return items


async def run_output_work(items: int, work: Callable[[*Args], T], *args: *Args) -> T:
    """Run work on that many tokens and log-probabilities: on a thread if they are many, and otherwise at once."""
    if items <= MAX_ITEMS_ON_LOOP:
        return work(*args)
    return await run_in_thread("output", items * ITEM_BYTES, lambda: work(*args))


async def stream_outputs(
    frontend: Frontend, generations: Sequence[Generation], streaming: bool = True
) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """Run the generations, and yield their pieces, each with its generation's index.

    A reader that falls behind gets fewer and larger pieces. Whatever is unfinished when this generator is closed or
    cancelled is aborted, so use it under `contextlib.aclosing`.
    """
    notifier = _notifier_for(asyncio.get_running_loop())
    ready: dict[int, None] = {}
    has_output = asyncio.Event()

    def mark_ready(index: int) -> None:
        ready[index] = None
        has_output.set()

    for index, generation in enumerate(generations):
        generation.set_listener(functools.partial(notifier.notify, functools.partial(mark_ready, index)), streaming)
    unfinished = len(generations)
    try:
        frontend.submit(generations)
        while unfinished:
            await has_output.wait()
            has_output.clear()
            work = 0
            for index in list(ready):
                del ready[index]
                generation = generations[index]
                for choices, items in generation.unread_groups(MAX_ITEMS_PER_READ):
                    if piece := await run_output_work(items, generation.read, choices):
                        work += items + ITEMS_PER_CHOICE * len(piece.outputs)
                        unfinished -= piece.finished
                        yield index, piece
                if work > MAX_ITEMS_ON_LOOP:  # Many small pieces add up, so let the other tasks run.
                    work = 0
                    await asyncio.sleep(0)
    finally:
        for generation in generations:
            generation.abort()


async def collect_outputs(frontend: Frontend, generations: Sequence[Generation]) -> list[RequestOutput]:
    """Run the generations until they finish, and return one whole output for each."""
    results = [generation.empty_output() for generation in generations]
    async with contextlib.aclosing(stream_outputs(frontend, generations, streaming=False)) as pieces:
        async for index, piece in pieces:
            results[index].add(piece)
    return results
