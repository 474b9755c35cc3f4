"""Runs generations for an asyncio loop. The servers and `AsyncLLM` are built on this."""

import asyncio
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence

from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.outputs import RequestOutput

LARGE_PIECE = 2048  # tokens and log-probabilities, which take some milliseconds. More would hold up the other streams.


class _Doorbell:
    """Carries a step's many notices from the engine's thread to a loop, with one wake-up for all."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._calls: deque[Callable[[], None]] = deque()
        self._rung = False

    def ring(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        if not self._rung and (loop := self._loop()):
            self._rung = True
            with contextlib.suppress(RuntimeError):  # the loop is closed, so no one is listening
                loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._rung = False
        while self._calls:
            self._calls.popleft()()


_doorbells: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Doorbell] = weakref.WeakKeyDictionary()


def is_large(piece: RequestOutput) -> bool:
    """Whether writing it out is work for another thread than the loop's."""
    work = sum(len(each or ()) for each in piece.prompt_logprobs) if piece.prompt_logprobs else 0
    for output in piece.outputs:
        work += len(output.token_ids) + (sum(map(len, output.logprobs)) if output.logprobs else 0)
    return work > LARGE_PIECE


async def stream_outputs(
    frontend: Frontend, generations: Sequence[Generation], streaming: bool = True
) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """Run the generations, and yield their pieces, each with its generation's index.

    A reader that falls behind gets fewer and larger pieces. Whatever is unfinished when this generator is closed or
    cancelled is aborted, so use it under `contextlib.aclosing`.
    """
    loop = asyncio.get_running_loop()
    doorbell = _doorbells.get(loop) or _doorbells.setdefault(loop, _Doorbell(loop))
    ready: dict[int, None] = {}
    news = asyncio.Event()

    def note(index: int) -> None:
        ready[index] = None
        news.set()

    for index, generation in enumerate(generations):
        generation.watch(functools.partial(doorbell.ring, functools.partial(note, index)), streaming)
    unfinished = len(generations)
    try:
        frontend.submit(generations)
        while unfinished:
            await news.wait()
            news.clear()
            work = 0
            for index in list(ready):
                del ready[index]
                generation = generations[index]
                if (backlog := generation.backlog) > LARGE_PIECE:
                    piece = await asyncio.to_thread(generation.read)
                else:
                    piece, work = generation.read(), work + backlog
                if piece:
                    unfinished -= piece.finished
                    yield index, piece
                if work > LARGE_PIECE:  # many small ones add up
                    work = 0
                    await asyncio.sleep(0)
    finally:
        for generation in generations:
            generation.abort()


async def collect_outputs(frontend: Frontend, generations: Sequence[Generation]) -> list[RequestOutput]:
    """Run the generations to their ends."""
    results = [generation.empty_output() for generation in generations]
    async with contextlib.aclosing(stream_outputs(frontend, generations, streaming=False)) as pieces:
        async for index, piece in pieces:
            results[index].add(piece)
    return results
