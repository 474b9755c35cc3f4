"""Has cuBLAS load its kernels before any request comes.

cuBLAS picks another kernel every few rows, and loads each at its first use. A load waits for the device to go idle,
which empties the queue of steps.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vattn.kvmem.serial import SerialThread
from vattn.workers.kernels.fp8 import MAX_UNQUANTIZED_ROWS

ROWS = (*range(1, 257), *range(258, 1025, 6), *range(1031, 16385, 97), *range(16385, 32769, 389))


class MatmulRecorder(TorchFunctionMode):
    """A context manager that records the kinds of matmul that run inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[tuple[Any, ...], tuple[Callable[..., Any], int, tuple[Any, ...]]] = {}
        self._scaled: dict[tuple[Any, ...], tuple[int, tuple[Any, ...]]] = {}  # those in FP8

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if (func is F.linear or func is Tensor.addmm_) and args[0].dim() == 2:  # transformers' code has batches
            varying = 1 if func is F.linear else 2  # the first arguments have a row for each token
            key = (func, args[0].shape[1:], *(getattr(each, "shape", None) for each in args[varying:]))
            rows = max(len(args[0]), self._seen[key][1] if key in self._seen else 0)
            self._seen[key] = func, rows, (*(each.shape[1] for each in args[:varying]), *args[varying:])
        elif func is torch._scaled_mm:
            key = (args[1].shape, args[4] is None)
            rows = max(len(args[0]), self._scaled[key][0] if key in self._scaled else 0)
            self._scaled[key] = rows, (args[1], *args[3:])
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def running_meanwhile(self, device: torch.device) -> Iterator[None]:
        """Call `run_at_all_sizes` on another thread during the block, which may capture graphs."""

        def prepare() -> None:
            torch.cuda.set_device(device)
            torch.cuda.current_blas_handle()  # Each thread has its own, and none can be created during a capture.

        thread = SerialThread("vattn-cublas")
        try:
            if device.type == "cuda":
                thread.submit(prepare).result()
            done = thread.submit(self.run_at_all_sizes)
            yield
            done.result()
        finally:
            thread.stop()

    @torch.inference_mode()
    def run_at_all_sizes(self) -> None:
        """Run each of them on many numbers of rows, up to the most that it has had."""
        for func, most, arguments in self._seen.values():
            weight = next(each for each in arguments if isinstance(each, Tensor))
            inputs = [weight.new_zeros(most, each) for each in arguments if isinstance(each, int)]
            for rows in (rows for rows in reversed(ROWS) if rows <= most):
                func(*(each[:rows] for each in inputs), *arguments[len(inputs) :])
        for most, (weight, scales, *rest) in self._scaled.values():
            x, ones = weight.new_zeros(most, len(weight)), scales.new_ones(most, 1)
            for rows in (rows for rows in reversed(ROWS) if MAX_UNQUANTIZED_ROWS < rows <= most):
                torch._scaled_mm(x[:rows], weight, ones[:rows], scales, *rest)
