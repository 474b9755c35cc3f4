"""Copies a checkpoint's tensors to a GPU, through pinned memory and on several threads.

From a mapped file, CUDA would stage the copy on the caller's thread, at about a tenth of the speed of the bus.
"""

import itertools
import os
from concurrent.futures import Future, wait
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vattn.kvmem.serial import SerialThread
from vattn.workers.checkpoint.read_ahead import as_integers

MAX_THREADS = 8
MIN_BYTES = 1 << 16
PIECE_BYTES = 16 << 20  # Torch keeps the pinned memory for one piece of each thread.


class Uploader:
    """A context manager, which must end before the checkpoint is closed."""

    def __init__(self) -> None:
        self._threads = [SerialThread("vattn-upload") for _ in range(min(len(os.sched_getaffinity(0)), MAX_THREADS))]
        self._turns = itertools.cycle(self._threads)
        self._pending: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for thread in self._threads:
            thread.stop()

    @staticmethod
    def suits(values: Tensor) -> bool:
        """A small tensor is copied sooner than it is handed over, and the GPU transposes sooner than NumPy does."""
        return values.is_cpu and values.nbytes >= MIN_BYTES and values.stride(-1) == 1

    def start_copy(self, out: Tensor, values: Tensor) -> None:
        """Both have the same shape, which is not empty. `out` may be read only after `finish`."""
        rows = max(PIECE_BYTES // values[0].nbytes, 1)
        for pieces in zip(out.split(rows), values.split(rows), strict=True):
            self._pending.append(next(self._turns).submit(_copy, *pieces))

    def finish(self) -> None:
        pending, self._pending = self._pending, []
        wait(pending)
        for each in pending:
            each.result()


@torch.inference_mode()
def _copy(out: Tensor, values: Tensor) -> None:
    with torch.cuda.device_of(out):  # Otherwise pinning would create a context on GPU 0.
        staged = torch.empty(values.shape, dtype=values.dtype, pin_memory=out.is_cuda)
        np.copyto(as_integers(staged), as_integers(values))  # Torch would start more threads from each of ours.
        out.copy_(staged)
