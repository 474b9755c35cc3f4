"""CUDA graphs of the forward pass, so that a decoding step costs the host one launch."""

import bisect
import gc
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from vattn.workers.transfer import Arrays, pack, unpack

SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))  # beyond these, launches hide behind the kernels


class Graphs:
    """A graph is captured the first time that inputs of its shapes come."""

    def __init__(self, forward: Callable[[dict[str, Tensor]], Tensor], max_rows: int, like: Tensor) -> None:
        """`like` has the dtype, device and width of what `forward` returns."""
        self.sizes = SIZES[: bisect.bisect_left(SIZES, max_rows) + 1]
        self._forward = forward
        self._out = like.new_empty(self.sizes[-1], like.shape[-1])
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(like.device)

    def padded(self, rows: int) -> int | None:
        """The size of the graph that would run so many rows."""
        return self.sizes[bisect.bisect_left(self.sizes, rows)] if rows <= self.sizes[-1] else None

    def run(self, rows: int, arrays: Arrays) -> Tensor:
        """The result is overwritten by the next run."""
        key, packed = (rows, *arrays), pack(arrays, self._out.device)
        if key in self._graphs:
            graph, inputs = self._graphs[key]
            inputs.copy_(packed, non_blocking=True)
            graph.replay()
            return self._out[:rows]
        inputs = packed.to(self._out.device, non_blocking=True)
        views = unpack(inputs, arrays)
        result = self._forward(views)  # this also compiles whatever the capture needs
        self._graphs[key] = self._capture(lambda: self._out[:rows].copy_(self._forward(views))), inputs
        return result

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # a finaliser that calls CUDA would spoil the capture
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the mapper's calls go on
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph
