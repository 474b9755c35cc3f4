"""The model runner: it builds a batch's device inputs, and runs the model on them, in a CUDA graph if one fits."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from vattn.workers.attention.step import Attention, AttentionLayer, StepAttention
from vattn.workers.batch import LAST_SAMPLED, Batch, BatchShape
from vattn.workers.execution.graph_shapes import GraphShapes
from vattn.workers.execution.graphs import Graphs, StepInputs
from vattn.workers.execution.loader import Model
from vattn.workers.lora.adapters import Adapters
from vattn.workers.transfer import padded, upload_nested


class Runner:
    def __init__(self, model: Model, attention: Attention, graph_requests: int, graph_tokens: int) -> None:
        """Batches of up to `graph_requests` requests and `graph_tokens` tokens may run as CUDA graphs."""
        self.model: Model | None = model  # None while the worker sleeps
        self.attention = attention
        keys = next(layer.keys for layer in attention.layers if isinstance(layer, AttentionLayer))
        self._device = keys.device
        self.last_tokens = torch.zeros(len(keys), dtype=torch.int64, device=self._device)  # by reqId; the sampler's
        self.adapters: Adapters | None = None
        self.graphs = None
        if graph_requests:
            shapes = GraphShapes(graph_requests, graph_tokens if attention.prefills_in_graphs else 0)
            self.graphs = Graphs(shapes, model.vocabulary.embedding)

    def run(self, batch: Batch, every_token: bool = False, graph: BatchShape | None = None) -> Tensor:
        """The hidden state of each request's last token, or of every token. Rows of padding may follow."""
        graph = graph or self._graph_for(batch, every_token)
        token_ids = padded(batch.token_ids, graph.tokens if graph else len(batch.token_ids))
        inputs = StepInputs(token_ids, self.attention.plan(batch, graph, every_token))
        if self.graphs and graph:
            return self.graphs.run(graph, inputs, functools.partial(self._forward, batch, graph), self._has_adapters)
        return self._forward(batch, None, upload_nested(self._device, inputs))

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.model
        return self.model.vocabulary.logits(hidden)

    def _graph_for(self, batch: Batch, every_token: bool) -> BatchShape | None:
        exact = self.attention.shape_of(batch)
        if not self.graphs or (exact.prefills and every_token) or self.attention.prefers_no_graph(batch):
            return None
        return self.graphs.shapes.smallest_for(exact)

    def _forward(self, batch: Batch, graph: BatchShape | None, inputs: StepInputs[Tensor]) -> Tensor:
        assert self.model
        forward = functools.partial(self.model.forward, self._token_ids(inputs))
        return self._call_model(forward, self.attention.for_step(batch, graph, inputs.attention))

    @property
    def _has_adapters(self) -> bool:
        return bool(self.adapters and self.adapters.in_step)

    def _call_model(self, forward: Callable[[StepAttention], Tensor], attention: StepAttention) -> Tensor:
        """Adapters are assigned by token, so in a step that has any, the last layer computes every token too."""
        if self._has_adapters and (last_layer := attention.inputs.last_layer):
            return forward(attention.for_every_token())[last_layer.output_rows]
        return forward(attention)

    def _token_ids(self, inputs: StepInputs[Tensor]) -> Tensor:
        sampled = self.last_tokens[inputs.attention.req_ids]
        return torch.where(inputs.token_ids == LAST_SAMPLED, sampled, inputs.token_ids)
