"""A thread that runs calls in order."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def call_now(call: Callable[..., T], *arguments: Any) -> Future[T]:
    """Like `SerialThread.submit`, but the call runs on the caller's thread."""
    future: Future[T] = Future()
    try:
        future.set_result(call(*arguments))
    except BaseException as error:
        future.set_exception(error)
    return future


class SerialThread:
    """A ThreadPoolExecutor will not do: it refuses work once the main thread ends, which is when engines are closed."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call, arguments))
        return future

    def is_current(self) -> bool:
        """Whether the caller runs on this thread."""
        return threading.current_thread() is self._thread

    def stop(self, wait: bool = True) -> None:
        """Ends the thread after the calls that were already submitted."""
        self._calls.put(None)
        if wait and not self.is_current():
            self._thread.join()

    def _run(self) -> None:
        while item := self._calls.get():
            future, call, arguments = item
            try:
                future.set_result(call(*arguments))
            except BaseException as error:
                future.set_exception(error)
            del item, future, call, arguments  # or they would live until the next call
