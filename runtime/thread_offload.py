"""Runs slow work on threads, so that neither an event loop nor another caller's quick work waits for it.

There is a thread pool for each kind of work and each class of size. So a job queues only behind jobs like itself: a
client that sends many huge schemas delays other huge schemas, and nothing else.
"""

import asyncio
import bisect
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

T = TypeVar("T")
Kind = Literal["parse", "tokenize", "grammar", "images", "output"]

SIZE_CLASS_BYTES = (2**14, 2**17, 2**20)  # The upper bound of each class but the last.
# A thread that wants the GIL waits this long for a busy one, where Python's default is 5 ms. The engine's thread and
# the loop release the GIL many times in a step, so at the default one busy thread would slow them a hundredfold.
SWITCH_SECONDS_WHILE_BUSY = 0.0001
# Parsing spends much of its time in C calls that keep the GIL whatever the interval is. So between two large jobs, a
# thread that parses rests for this multiple of the first job's CPU time.
REST_RATIO, MAX_REST_SECONDS = 3, 0.2


async def run_in_thread(kind: Kind, num_bytes: int, work: Callable[[], T]) -> T:
    """Run `work`, whose input has about `num_bytes`. If the caller is cancelled before it starts, it never runs."""
    size_class = bisect.bisect_left(SIZE_CLASS_BYTES, num_bytes)

    def run() -> T:
        if not size_class:
            return work()
        with _resting_between_jobs() if kind == "parse" else contextlib.nullcontext(), _gil.switching_often():
            return work()

    return await asyncio.get_running_loop().run_in_executor(_pool(kind, size_class), run)


async def run_in_thread_if_large(kind: Kind, num_bytes: int, work: Callable[[], T]) -> T:
    """For work whose time depends only on its size. A small job is done sooner than it is handed to a thread."""
    return work() if num_bytes <= SIZE_CLASS_BYTES[0] else await run_in_thread(kind, num_bytes, work)


@functools.cache
def _pool(kind: Kind, size_class: int) -> ThreadPoolExecutor:
    """Tokenizers and grammars release the GIL, so they gain from threads on up to half of the cores.

    Other work is Python. A second thread would not finish it sooner, and would slow the engine and the loop further.
    """
    if kind == "images":  # Pillow releases the GIL too, and a download only waits.
        return ThreadPoolExecutor(min(max(len(os.sched_getaffinity(0)) // 2, 2), 8), f"vattn-{kind}-{size_class}")
    threads = min(len(os.sched_getaffinity(0)) // 2, 8) if kind in ("tokenize", "grammar") else 1
    if size_class == len(SIZE_CLASS_BYTES):  # The largest jobs take much memory.
        threads = min(threads, 2)
    threads = max(threads, 1 if size_class else 2)  # Even a small grammar can be slow to compile.
    return ThreadPoolExecutor(threads, f"vattn-{kind}-{size_class}")


_this_thread = threading.local()


@contextlib.contextmanager
def _resting_between_jobs() -> Iterator[None]:
    """The rest comes before the next job, so it delays a job only when several come at once."""
    time.sleep(max(getattr(_this_thread, "rests_until", 0) - time.monotonic(), 0))
    start = time.thread_time()
    try:
        yield
    finally:
        _this_thread.rests_until = time.monotonic() + min(REST_RATIO * (time.thread_time() - start), MAX_REST_SECONDS)


class _SwitchInterval:
    """Keeps the interpreter's switch interval short for as long as any large job runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs = 0
        self._usual_seconds = sys.getswitchinterval()

    @contextlib.contextmanager
    def switching_often(self) -> Iterator[None]:
        with self._lock:
            if not self._jobs:
                self._usual_seconds = sys.getswitchinterval()
                sys.setswitchinterval(SWITCH_SECONDS_WHILE_BUSY)
            self._jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                if not self._jobs:
                    sys.setswitchinterval(self._usual_seconds)


_gil = _SwitchInterval()
