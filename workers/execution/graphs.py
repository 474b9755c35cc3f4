"""CUDA graphs of the forward pass, so that a step costs the host one launch."""

import gc
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from vattn.workers.attention.inputs import AttentionInputs
from vattn.workers.batch import BatchShape
from vattn.workers.execution.graph_shapes import GraphShapes
from vattn.workers.transfer import Array, Ints, Nested, Packer, arrays_of, structure_of, unpack, with_tensors


class StepInputs(NamedTuple, Generic[Array]):
    """All that a forward pass reads of a step."""

    token_ids: Array  # [tokens]
    attention: AttentionInputs[Array]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    buffer: Tensor  # on the device, where the graph reads its inputs
    pack: Packer


class Graphs:
    """A graph is captured the first time that inputs of its structure come. The warm-up sends the usual steps."""

    def __init__(self, shapes: GraphShapes, like: Tensor) -> None:
        """`like` has the dtype, the device and the width of the forward pass's result."""
        self.shapes = shapes
        self._out = like.new_empty(shapes.max_requests, like.shape[-1])
        self._graphs: dict[tuple[Hashable, Nested], _Captured] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(like.device)
        torch.cuda.current_blas_handle()  # cuBLAS cannot create its handle during a capture

    def run(
        self,
        shape: BatchShape,
        inputs: StepInputs[Ints],
        forward: Callable[[StepInputs[Tensor]], Tensor],
        variant: Hashable,
    ) -> Tensor:
        """Each `variant` of `forward` has graphs of its own. The result is overwritten by the next run."""
        out = self._out[: shape.requests]
        self.replay((shape, variant), inputs, lambda tensors: out.copy_(forward(tensors)))
        return out

    def buffer_of(self, hidden: Tensor) -> Tensor | None:
        """If this is a result of `run`, the buffer that holds every such result, which other graphs may read."""
        return self._out if hidden.data_ptr() == self._out.data_ptr() else None

    def replay(self, name: Hashable, inputs: Nested, work: Callable[[Any], object]) -> None:
        """Run `work` on the device's copy of `inputs`. All else that its kernels depend on must be part of `name`."""
        key, arrays = (name, structure_of(inputs)), arrays_of(inputs)
        if captured := self._graphs.get(key):
            captured.buffer.copy_(captured.pack(arrays), non_blocking=True)
        else:
            pack = Packer(arrays, self._out.device)
            buffer = pack(arrays).to(self._out.device, non_blocking=True)
            graph = self._capture(lambda: work(with_tensors(inputs, iter(unpack(buffer, arrays)))))
            captured = self._graphs[key] = _Captured(graph, buffer, pack)
        captured.graph.replay()

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # a finaliser that calls CUDA would spoil the capture
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the mapper's thread goes on
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph
