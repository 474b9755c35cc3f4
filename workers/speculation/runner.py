"""Runs the phases of a step that involve a model: drafting, the target's forward pass, and accepting.

Each has a method that plans its inputs on the host, and one that computes on the device, in a CUDA graph if one fits.
Only the warm-up names the graph.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vattn.workers.attention.inputs import AttentionInputs
from vattn.workers.attention.step import Attention, AttentionLayer, StepAttention
from vattn.workers.batch import LAST_SAMPLED, Batch, BatchShape
from vattn.workers.execution.graph_shapes import GraphShapes
from vattn.workers.execution.graphs import Graphs
from vattn.workers.execution.runner import Runner
from vattn.workers.recurrent.layer import Projections, RecurrentLayer
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.spec.step_sizes import MAX_DRAFTED_ROWS
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.attention import at_positions, for_speculation
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.buffers import Buffers
from vattn.workers.speculation.drafters.base import Drafter, Drafting, Verified
from vattn.workers.speculation.recurrent import DraftedStates
from vattn.workers.speculation.verifier import Noise, Verifier, keys_at
from vattn.workers.transfer import Array, Ints, Nested, padded, upload_nested


class DraftInputs(NamedTuple, Generic[Array]):
    """For the requests that get drafts."""

    req_ids: Array
    drafts: Array
    least_starts: Array
    noise: Noise[Array] | None
    attention: AttentionInputs[Array] | None  # the drafter's


class ForwardInputs(NamedTuple, Generic[Array]):
    token_ids: Array
    offsets: Array  # see `DraftedBatch`
    attention: AttentionInputs[Array]
    runs: "Array | None"  # see `DraftedStates`; None if the step has no drafts, or the model no recurrent layers


class AcceptInputs(NamedTuple, Generic[Array]):
    next_token_ids: Array  # this and the next, for each token
    token_req_ids: Array
    req_ids: Array  # from here on, for each request
    first_rows: Array
    drafts: Array
    synthetic: "Array | None"  # how many drafts to accept, whatever they are
    runs: "Array | None"
    attention: AttentionInputs[Array] | None  # the drafter's


@dataclass(frozen=True)
class _TargetAttention(StepAttention):
    runs: Tensor | None
    states: Mapping[int, DraftedStates]  # by layer
    taps: Mapping[int, Tensor]  # by layer: where to copy the residual stream as it enters that layer

    def gated_delta(
        self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GatedDeltaWeights
    ) -> Tensor:
        out = super().gated_delta(layer, qkv, z, b, a, weights)
        if self.runs is not None:
            self.states[layer].verify(Projections(qkv, z, b, a), weights, self.runs, out)
        return out

    def output_rows(self, layer: int, x: Tensor) -> Tensor:
        """Every token goes on. A model's last call for a layer has the residual stream, before the layer adds to it."""
        if layer in self.taps and x.shape == self.taps[layer].shape:
            self.taps[layer].copy_(x)
        return x


class SpeculativeRunner:
    def __init__(
        self, config: WorkerConfig, target: Runner, drafter: Drafter, draft_attention: Attention | None, graphs: bool
    ) -> None:
        """`target` holds the model and its attention, and runs no step itself."""
        assert config.speculative_config
        self._speculation, self._target, self._drafter = config.speculative_config, target, drafter
        dtype, drafts, ranks = getattr(torch, config.dtype), self._speculation.max_drafts, drafter.shard.size
        self._attention = for_speculation(target.attention, config.model.heads // ranks, dtype, drafts)
        draft_heads = drafter.config.model.heads // ranks
        self._draft_attention = draft_attention and for_speculation(draft_attention, draft_heads, dtype, drafts)
        self._observe_attention = self._draft_attention if drafter.attends_in_observe else None
        self._lag = int(self._speculation.reads_next_token)  # a head's input for a token is at the position before it
        self._device, rows = target.last_tokens.device, config.max_num_batched_tokens
        decode_rows = min(config.max_num_seqs * (1 + drafts), rows)
        self.shapes = None
        if graphs:
            replays = all(each.prefills_in_graphs for each in (self._attention, self._observe_attention) if each)
            self.shapes = GraphShapes(decode_rows, rows if replays else 0)
            rows = max(rows, *(shape.tokens for shape in self.shapes.all))
        assert target.model
        embedding = target.model.vocabulary.embedding
        self.buffers = Buffers(config, len(target.last_tokens), rows, len(drafter.tapped_layers), embedding)
        self._graphs = Graphs(self.shapes, self.buffers.hidden) if self.shapes else None
        self.verifier = Verifier(
            target.logits, config.model.vocab_size, self._attention.kernels, self.buffers, config.logprobs_mode
        )
        self._states = _drafted_states(self._attention.layers, min(decode_rows, MAX_DRAFTED_ROWS))
        self._random = np.random.default_rng(0)  # for synthetic acceptance; the same on every rank

    def draft(self, batch: DraftedBatch, graph: BatchShape | None = None) -> None:
        """Fill in `Buffers.proposals`."""
        if not (count := int(np.count_nonzero(batch.drafts))):
            return
        req_ids, starts, drafts = batch.requests.req_ids[-count:], batch.requests.starts[-count:], batch.drafts[-count:]
        decodes = Batch(req_ids, starts - self._lag, np.ones_like(starts), np.full(count, LAST_SAMPLED), count)
        graph, most = graph or self._graph_for(decodes), int(drafts.max())
        size = graph.requests if graph else count
        req_ids, starts = padded(req_ids, size, -1), padded(starts, size)
        inputs = DraftInputs(
            req_ids,
            padded(drafts, size),
            starts,
            self.verifier.noise(req_ids, starts + 1, self.buffers.max_drafts + most),
            self._draft_attention.plan(decodes, graph, every_token=True) if self._draft_attention else None,
        )
        self._run(f"draft {most}", graph, inputs, functools.partial(self._draft, decodes, graph, most))

    def forward(self, batch: DraftedBatch, graph: BatchShape | None = None) -> None:
        """Fill in what `Buffers` has for each token, up to the target's hidden states."""
        graph = graph or self._graph_for(batch.rows)
        attention, runs = self._attention.plan(batch.rows, graph, every_token=True), self._runs(batch, graph)
        if attention.recurrent and runs is not None:  # the layers' own kernels stop before the requests with drafts
            attention.recurrent.sizes[2] = batch.first_rows[batch.drafts > 0][0]
        tokens = len(attention.positions)
        inputs = ForwardInputs(padded(batch.token_ids, tokens), padded(batch.offsets, tokens, -1), attention, runs)
        self._run("forward", graph, inputs, functools.partial(self._forward, batch.rows, graph))

    def accept(self, batch: DraftedBatch, graph: BatchShape | None = None) -> None:
        """Compare the drafts with the sampled tokens, and advance each request by those that are right."""
        graph, synthetic = graph or self._graph_for(batch.rows), None
        tokens, size = (graph.tokens, graph.requests) if graph else (len(batch.token_ids), len(batch.drafts))
        if length := self._speculation.synthetic_length:
            synthetic = (length - 1 + self._random.random(size)).astype(int)  # one of the two nearest whole numbers
        inputs = AcceptInputs(
            padded(batch.next_token_ids, tokens),
            padded(np.repeat(batch.rows.req_ids, batch.rows.counts), tokens, -1),
            padded(batch.requests.req_ids, size, -1),
            padded(batch.first_rows, size),
            padded(batch.drafts, size),
            synthetic,
            self._runs(batch, graph),
            self._observe_attention.plan(batch.rows, graph, every_token=True) if self._observe_attention else None,
        )
        self._run("accept", graph, inputs, functools.partial(self._accept, batch.rows, graph))

    def _graph_for(self, batch: Batch) -> BatchShape | None:
        return self.shapes.smallest_for(self._attention.shape_of(batch)) if self.shapes else None

    def _runs(self, batch: DraftedBatch, graph: BatchShape | None) -> Ints | None:
        if not (self._states and batch.drafts.any()):
            return None
        counts = np.where(batch.drafts > 0, 1 + batch.drafts, 0)
        runs = np.stack([batch.first_rows, counts, batch.requests.req_ids, np.cumsum(counts) - counts], 1)
        return padded(runs, graph.requests) if graph else runs

    def _run(self, phase: str, graph: BatchShape | None, inputs: Nested, work: Callable[[Any], None]) -> None:
        if self._graphs and graph:
            self._graphs.replay((phase, graph), inputs, work)
        else:
            work(upload_nested(self._device, inputs))

    # The rest runs on the device, and must never wait for it.

    def _draft(self, batch: Batch, graph: BatchShape | None, count: int, inputs: DraftInputs[Tensor]) -> None:
        buffers, kernels, req_ids, noise = self.buffers, self._attention.kernels, inputs.req_ids, inputs.noise
        starts = buffers.num_computed_tokens[req_ids] * (req_ids >= 0)

        def attention(nth: int) -> StepAttention:
            # A request with fewer drafts than the others has no pages further on, so it stays at its last position.
            positions = (starts - self._lag).clamp(min=0) + inputs.drafts.clamp(max=nth)
            return self._for_drafter(batch, graph, inputs.attention, positions)

        def choose(logits: Tensor, nth: int) -> Tensor:
            if not noise:
                return kernels.max_logit(logits)[1]
            keys = keys_at(noise, starts - inputs.least_starts + nth)
            return kernels.sample(
                logits, torch.full_like(noise.top_p, -torch.inf), noise.temperature, noise.top_p, keys
            )

        drafts = self._drafter.propose(
            Drafting(req_ids, buffers.proposals[req_ids, 0], starts, count, attention, choose)
        )
        buffers.proposals[req_ids, 1 : 1 + count] = drafts

    def _forward(self, batch: Batch, graph: BatchShape | None, inputs: ForwardInputs[Tensor]) -> None:
        buffers, planned, offsets, tokens = self.buffers, inputs.attention, inputs.offsets, len(inputs.token_ids)
        from_host, req_ids = offsets < 0, planned.req_ids
        token_ids = torch.where(from_host, inputs.token_ids, buffers.proposals[req_ids, offsets])
        positions = torch.where(from_host, planned.positions, buffers.num_computed_tokens[req_ids] + offsets)
        buffers.token_ids[:tokens], buffers.positions[:tokens] = token_ids, positions
        step = self._attention.for_step(batch, graph, at_positions(self._attention, planned, positions))
        taps = {layer: buffers.residuals[:tokens, nth] for nth, layer in enumerate(self._drafter.tapped_layers)}
        attention = _TargetAttention(step.attention, step.inputs, step.spans, inputs.runs, self._states, taps)
        assert self._target.model
        buffers.hidden[:tokens] = self._target.model.forward(token_ids, attention)

    def _accept(self, batch: Batch, graph: BatchShape | None, inputs: AcceptInputs[Tensor]) -> None:
        buffers, req_ids, first_rows = self.buffers, inputs.req_ids, inputs.first_rows
        tokens = len(inputs.next_token_ids)
        token_ids, positions = buffers.token_ids[:tokens], buffers.positions[:tokens]
        is_sampled = inputs.next_token_ids == LAST_SAMPLED
        next_token_ids = torch.where(is_sampled, buffers.sampled[:tokens], inputs.next_token_ids)
        nth = torch.arange(1 + buffers.max_drafts, device=self._device)
        rows = (first_rows[:, None] + nth).clamp(max=tokens - 1)
        new_tokens = next_token_ids[rows]
        accepted = inputs.synthetic
        if accepted is None:
            accepted = (token_ids[rows[:, 1:]] == new_tokens[:, :-1]).cumprod(1).sum(1).int()
        accepted = torch.minimum(accepted, inputs.drafts)
        last_rows, counts = first_rows + accepted, (accepted + 1) * is_sampled[first_rows] * (req_ids >= 0)
        buffers.num_new_tokens[: len(counts)] = counts
        buffers.num_computed_tokens[req_ids] = positions[last_rows] + 1
        buffers.proposals[req_ids, 0] = next_token_ids[last_rows]
        if inputs.runs is not None:
            runs = inputs.runs.clone()
            runs[:, 1] = torch.minimum(runs[:, 1], counts)
            for states in self._states.values():
                states.commit(runs)
        self._drafter.observe(
            Verified(
                token_ids,
                next_token_ids,
                buffers.hidden[:tokens],
                buffers.residuals[:tokens],
                inputs.attention and self._for_drafter(batch, graph, inputs.attention, positions),
                functools.partial(self._write_drafters_cache, inputs.token_req_ids, positions),
                req_ids,
                last_rows,
                new_tokens,
                counts,
                positions[first_rows] + 1,
            )
        )

    def _for_drafter(
        self, batch: Batch, graph: BatchShape | None, inputs: AttentionInputs[Tensor] | None, positions: Tensor
    ) -> StepAttention:
        assert self._draft_attention
        assert inputs
        return self._draft_attention.for_step(batch, graph, at_positions(self._draft_attention, inputs, positions))

    def _write_drafters_cache(self, req_ids: Tensor, positions: Tensor, qkv: Tensor) -> None:
        layer = self._draft_attention and self._draft_attention.layers[0]
        assert isinstance(layer, AttentionLayer)
        self._attention.kernels.rope_and_cache(qkv, layer.rope, req_ids, positions, layer.keys, layer.values)


def _drafted_states(layers: Sequence[object], max_rows: int) -> dict[int, DraftedStates]:
    recurrent = {n: layer for n, layer in enumerate(layers) if isinstance(layer, RecurrentLayer)}
    if any(layer.states.is_cuda for layer in recurrent.values()):
        from vattn.workers.speculation.recurrent_gpu import GpuDraftedStates  # late, since it loads Triton

        return {n: GpuDraftedStates(layer, max_rows) for n, layer in recurrent.items()}
    return {n: DraftedStates(layer, max_rows) for n, layer in recurrent.items()}
