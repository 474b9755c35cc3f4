"""The model runner of a stage: it receives the residual stream, runs its own layers, and sends the stream on."""

import torch
from torch import Tensor

from vattn.workers.attention.step import Attention
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.execution.graphs import StepInputs
from vattn.workers.execution.loader import Model
from vattn.workers.execution.runner import Runner
from vattn.workers.pipeline.links import Links
from vattn.workers.transfer import padded, upload_nested


class StageRunner(Runner):
    """Only the rows of real tokens travel, so neighbouring stages need not choose the same CUDA graph, or any."""

    def __init__(
        self, model: Model, attention: Attention, graph_requests: int, graph_tokens: int, layers: range
    ) -> None:
        super().__init__(model, attention, graph_requests, graph_tokens)
        self.links = Links()  # Until the worker sets them, it runs alone and on zeros, which is how it warms up.
        self._is_first, self._is_last = layers.start == 0, layers.stop == len(attention.layers)
        embedding = model.vocabulary.embedding
        rows = max(shape.tokens for shape in self.graphs.shapes.all) if self.graphs else 0
        # [tokens, hidden_size]. Every graph reads its input here, and leaves its output here for the next stage.
        self._graph_residual = embedding.new_zeros(rows, embedding.shape[1])
        self._received: Tensor | None = None  # the input of the step that is being launched

    def run(self, batch: Batch, every_token: bool = False, graph: BatchShape | None = None) -> Tensor:
        """Before the last stage, the result is the residual stream of every token."""
        graph, tokens = graph or self._graph_for(batch, every_token), len(batch.token_ids)
        if not self._is_first:
            self._received = self._receive(tokens, graph)
        if self._is_last:
            hidden = super().run(batch, every_token, graph)
        else:
            hidden = self._run_every_token(batch, graph)
            self.links.send(hidden[:tokens])
        self._received = None
        return hidden

    def _receive(self, tokens: int, graph: BatchShape | None) -> Tensor:
        """Padding rows are zeros. Layers add to them in place, so over many steps they would overflow otherwise."""
        buffer = self._graph_residual
        residual = buffer[: graph.tokens].zero_() if graph else buffer.new_zeros(tokens, buffer.shape[1])
        self.links.receive(residual[:tokens])
        return residual

    def _run_every_token(self, batch: Batch, graph: BatchShape | None) -> Tensor:
        token_ids = padded(batch.token_ids, graph.tokens if graph else len(batch.token_ids))
        inputs = StepInputs(token_ids, self.attention.plan(batch, graph, every_token=True))
        if not (self.graphs and graph):
            return self._forward(batch, None, upload_nested(self._device, inputs))
        out = self._graph_residual[: graph.tokens]
        self.graphs.replay(
            (graph, self._has_adapters), inputs, lambda tensors: out.copy_(self._forward(batch, graph, tensors))
        )
        return out

    def _token_ids(self, inputs: StepInputs[Tensor]) -> Tensor:
        """The model's input, which after the first stage is the residual stream."""
        return inputs.token_ids.to(torch.int64) if self._received is None else self._received
