"""CUDA graphs of the forward pass, so that a step costs the host one launch."""

import bisect
import gc
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.workers.transfer import Arrays, pack, unpack

# Beyond these, launches hide behind the kernels.
ROWS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))  # of a step in which each computes one token
TOKENS = (16, 64, *range(128, 1537, 128))  # of any other
SPANS = 32
# The last layer runs for as many rows as its graph has. The commonest steps have a second graph with fewer.
COMMON_TOKENS, FEWER_ROWS = (512, 1024, 1536), 256


class GraphShape(NamedTuple):
    tokens: int
    rows: int  # requests
    spans: int  # those of them that compute several tokens


def _up_to(sizes: Sequence[int], most: int) -> Sequence[int]:
    return sizes[: bisect.bisect_left(sizes, most) + 1] if most else ()


class Graphs:
    """A graph is captured the first time that inputs of its shapes come."""

    def __init__(self, max_rows: int, max_tokens: int, like: Tensor) -> None:
        """`like` has the dtype, device and width of the forward pass's result."""
        sizes = _up_to(ROWS, max_rows)
        self._decoding = [GraphShape(rows, rows, 0) for rows in sizes]
        mixed = [GraphShape(tokens, min(tokens, sizes[-1]), SPANS) for tokens in _up_to(TOKENS, max_tokens)]
        fewer = [each._replace(rows=FEWER_ROWS) for each in mixed if each.tokens in COMMON_TOKENS]
        self._mixed = sorted(mixed + fewer) if sizes[-1] > FEWER_ROWS else mixed
        self.shapes = self._decoding + self._mixed
        self._out = like.new_empty(sizes[-1], like.shape[-1])
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(like.device)
        torch.cuda.current_blas_handle()  # a capture could not make it

    def holding(self, step: GraphShape) -> GraphShape | None:
        """The smallest graph that can run such a step."""
        shapes = self._mixed if step.spans else self._decoding
        large_enough = shapes[bisect.bisect_left(shapes, (step.tokens,)) :] if step.spans <= SPANS else ()
        return next((shape for shape in large_enough if step.rows <= shape.rows), None)

    def run(self, shape: GraphShape, arrays: Arrays, forward: Callable[[dict[str, Tensor]], Tensor]) -> Tensor:
        """The result is overwritten by the next run."""
        key, packed, out = (shape, *arrays), pack(arrays, self._out.device), self._out[: shape.rows]
        if key in self._graphs:
            graph, inputs = self._graphs[key]
            inputs.copy_(packed, non_blocking=True)
        else:
            inputs = packed.to(self._out.device, non_blocking=True)
            graph = self._capture(lambda: out.copy_(forward(unpack(inputs, arrays))))
            self._graphs[key] = graph, inputs
        graph.replay()
        return out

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
