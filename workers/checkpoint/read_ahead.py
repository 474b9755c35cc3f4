"""Reads the checkpoint's files ahead of the loader, on several threads.

The files are mapped, and the loader copies from one tensor at a time. Left to itself, it would stop at every page
fault, and the storage would get one short read at a time. SSDs and network file systems need many at once.
"""

import contextlib
import math
import mmap
import queue
import threading
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch

from vattn.workers.checkpoint.parameter import Source
from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.transfer import INTEGER_TYPES

THREADS = 8
# How many weights it reads beyond the parameter that is being loaded: 1 GiB in 16 bits. Without a limit, a checkpoint
# that is larger than the host's memory would be evicted from the page cache before the loader came to it.
MAX_WEIGHTS_AHEAD = 1 << 29


class ReadAhead:
    """A context manager, which must end before the checkpoint is closed."""

    def __init__(self, checkpoint: Checkpoint, sources: Iterable[Source]) -> None:
        """`sources` are in the order in which they will be loaded."""
        self._checkpoint, self._upcoming = checkpoint, iter(sources)
        self._weights_ahead = 0
        self._queue: queue.SimpleQueue[Source | None] = queue.SimpleQueue()
        # A ThreadPoolExecutor would refuse work once the main thread has ended, and an engine may start or wake later.
        self._threads = [threading.Thread(target=self._read, name="vattn-read", daemon=True) for _ in range(THREADS)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._queue.get_nowait()
        for _thread in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def advance(self, loading: Iterable[Source]) -> None:
        """The loader is about to load these sources."""
        self._weights_ahead -= sum(math.prod(source.local_shape) for source in loading)
        while self._weights_ahead < MAX_WEIGHTS_AHEAD and (source := next(self._upcoming, None)):
            self._weights_ahead += math.prod(source.local_shape)
            self._queue.put(source)

    def _read(self) -> None:
        while source := self._queue.get():
            if (part := self._checkpoint.peek_part(source)) is not None:
                touch_pages(part)


def as_integers(tensor: torch.Tensor) -> np.ndarray:
    """A view for NumPy, which has no bfloat16."""
    integers: np.ndarray = torch.atleast_1d(tensor).view(INTEGER_TYPES[tensor.element_size()]).numpy()
    return integers


def touch_pages(part: torch.Tensor) -> None:
    """Read a value from each page. NumPy does that on this thread alone, and without the GIL."""
    if not part.numel():
        return
    integers = as_integers(part)
    rows = integers.T if integers.strides[0] < integers.strides[-1] else integers  # as they are stored
    (rows.ravel() if rows.flags.c_contiguous else rows)[..., :: mmap.PAGESIZE // rows.itemsize].max()
