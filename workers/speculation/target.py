"""The target model's forward pass over a step's tokens and drafts, and the CUDA graphs that all phases share.

A phase has a method that plans its inputs on the host, and one that computes on the device, in a graph if one fits.
Only the warm-up names the graph.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Step
from vattn.workers.attention.inputs import AttentionInputs
from vattn.workers.attention.step import StepAttention
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.execution.graph_shapes import GraphShapes
from vattn.workers.execution.graphs import Graphs
from vattn.workers.execution.runner import Runner
from vattn.workers.recurrent.layer import Projections, RecurrentLayer
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.shard import Shard
from vattn.workers.spec.step_sizes import MAX_DRAFTED_ROWS
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.attention import at_positions, for_speculation
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.buffers import Buffers
from vattn.workers.speculation.kernels.dispatch import speculation_kernels_for
from vattn.workers.speculation.recurrent import DraftedStates
from vattn.workers.transfer import Array, Ints, Nested, padded, upload_nested

CallModel = Callable[[Tensor, StepAttention], Tensor]  # from token ids to hidden states


class ForwardInputs(NamedTuple, Generic[Array]):
    token_ids: Array
    offsets: Array  # see `DraftedBatch`
    attention: AttentionInputs[Array]
    runs: "Array | None"  # see `DraftedStates`; None if the step has no drafts, or the model no recurrent layers


@dataclass(frozen=True)
class _TargetAttention(StepAttention):
    runs: Tensor | None
    states: DraftedStates | None
    taps: Mapping[int, Tensor]  # by layer: where to copy the residual stream as it enters that layer

    def gated_delta(
        self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GatedDeltaWeights
    ) -> Tensor:
        out = super().gated_delta(layer, qkv, z, b, a, weights)
        if self.states and self.runs is not None:
            self.states.verify(layer, Projections(qkv, z, b, a), weights, self.runs, out)
        return out

    def output_rows(self, layer: int, x: Tensor) -> Tensor:
        """Every token goes on. A model's last call for a layer has the residual stream, before the layer adds to it."""
        if layer in self.taps and x.shape == self.taps[layer].shape:
            speculation_kernels_for(x.device).copy_rows(x, self.taps[layer])
        return x


class TargetRunner:
    def __init__(self, config: WorkerConfig, shard: Shard, plain: Runner, graphs: bool, saved_steps: int = 1) -> None:
        """`plain` holds the model and its attention, and runs no step itself.

        Recurrent layers save the drafts of `saved_steps` steps, until those are accepted or rejected.
        """
        assert config.speculative_config
        assert plain.model
        self.plain, self.device = plain, plain.last_tokens.device
        drafts, self._tapped_layers = config.speculative_config.max_drafts, config.speculative_config.tapped_layers
        heads, rows = config.model.heads // shard.size, config.max_num_batched_tokens
        self.attention = for_speculation(plain.attention, heads, getattr(torch, config.dtype), drafts)
        decode_rows = min(config.max_num_seqs * (1 + drafts), rows)
        self.shapes = None
        if graphs:
            self.shapes = GraphShapes(decode_rows, rows if self.attention.prefills_in_graphs else 0)
            rows = max(rows, *(shape.tokens for shape in self.shapes.all))
        self.buffers = Buffers(config, len(plain.last_tokens), rows, plain.model.vocabulary.embedding)
        self.graphs = Graphs(self.shapes, self.buffers.hidden) if self.shapes else None
        self._max_drafted_rows = min(decode_rows, MAX_DRAFTED_ROWS)
        layers = {n: self.attention.layers[n] for n in shard.layers or range(config.model.layers)}
        recurrent = {n: layer for n, layer in layers.items() if isinstance(layer, RecurrentLayer)}
        self._states = _drafted_states(recurrent, saved_steps * self._max_drafted_rows, drafts) if recurrent else None

    def update(self, step: Step) -> None:
        """Take note of what a step brings for the forward pass, besides its batch."""

    def forward(self, batch: DraftedBatch, graph: BatchShape | None = None) -> None:
        """Fill in what `Buffers` has for each token, up to the target's hidden states."""
        self._launch(batch, batch.rows, graph or self.graph_for(batch.rows), self._call_model)

    def _launch(self, batch: DraftedBatch, rows: Batch, graph: BatchShape | None, model: CallModel) -> None:
        attention, runs = self.attention.plan(rows, graph, every_token=True), self.plan_runs(batch, graph)
        if attention.recurrent and runs is not None:  # the layers' own kernels stop before the requests with drafts
            attention.recurrent.sizes[2] = batch.first_rows[batch.drafts > 0][0]
        tokens = len(attention.positions)
        inputs = ForwardInputs(padded(batch.token_ids, tokens), padded(batch.offsets, tokens, -1), attention, runs)
        self.run("forward", graph, inputs, functools.partial(self._forward, rows, graph, model))

    def graph_for(self, batch: Batch) -> BatchShape | None:
        if not self.shapes or self.attention.prefers_no_graph(batch):
            return None
        return self.shapes.smallest_for(self.attention.shape_of(batch))

    def plan_runs(self, batch: DraftedBatch, graph: BatchShape | None) -> Ints | None:
        if not (self._states and batch.drafts.any()):
            return None
        counts = np.where(batch.drafts > 0, 1 + batch.drafts, 0)
        assert counts.sum() <= self._max_drafted_rows, "the recurrent layers have no room to save these rows"
        runs = np.stack([batch.first_rows, counts, batch.requests.req_ids, np.cumsum(counts) - counts], 1)
        return padded(runs, graph.requests) if graph else runs

    def run(self, phase: str, graph: BatchShape | None, inputs: Nested, work: Callable[[Any], None]) -> None:
        if self.graphs and graph:
            self.graphs.replay((phase, graph), inputs, work)
        else:
            work(upload_nested(self.device, inputs))

    # The rest runs on the device, and must never wait for it.

    def commit_states(self, runs: Tensor) -> None:
        """Advance the recurrent states over runs that now count only their accepted rows."""
        assert self._states
        self._states.commit(runs)

    def _forward(self, batch: Batch, graph: BatchShape | None, model: CallModel, inputs: ForwardInputs[Tensor]) -> None:
        buffers, planned, tokens = self.buffers, inputs.attention, len(inputs.token_ids)
        kernels = speculation_kernels_for(self.device)
        kernels.resolve_tokens(buffers, inputs.token_ids, inputs.offsets, planned.req_ids, planned.positions)
        token_ids, positions = buffers.token_ids[:tokens], buffers.positions[:tokens]
        step = self.attention.for_step(batch, graph, at_positions(self.attention, planned, positions))
        taps = {layer: buffers.residuals[:tokens, nth] for nth, layer in enumerate(self._tapped_layers)}
        attention = _TargetAttention(step.attention, step.inputs, step.spans, inputs.runs, self._states, taps)
        buffers.hidden[:tokens] = model(token_ids, attention)

    def _call_model(self, token_ids: Tensor, attention: StepAttention) -> Tensor:
        assert self.plain.model
        return self.plain.model.forward(token_ids, attention)


def _drafted_states(layers: Mapping[int, RecurrentLayer], max_rows: int, max_drafts: int) -> DraftedStates:
    if any(layer.states.is_cuda for layer in layers.values()):
        from vattn.workers.speculation.recurrent_gpu import GpuDraftedStates  # late, since it loads Triton

        return GpuDraftedStates(layers, max_rows, max_drafts)
    return DraftedStates(layers, max_rows)
