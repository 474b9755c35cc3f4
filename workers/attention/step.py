"""A model's attention. `Attention` plans a step on the host, and `StepAttention` is what the model's layers call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from vattn.workers.attention.backend import Scores, Spans
from vattn.workers.attention.expansion import SAVING_THAT_PAYS_FOR_NO_GRAPH, ExpansionPass
from vattn.workers.attention.group import AttentionGroup
from vattn.workers.attention.inputs import AttentionInputs, LastLayerInputs
from vattn.workers.attention.latent import LatentQkv, Qkv, rotate_and_cache
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.kernels.dispatch import Kernels
from vattn.workers.kernels.reference import latent_absorb
from vattn.workers.recurrent.inputs import plan_recurrent
from vattn.workers.recurrent.layer import Projections, RecurrentLayer
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.transfer import Ints, padded


class AttentionLayer(NamedTuple):
    keys: Tensor  # virtual, [slots, max_tokens, kv_heads, head_dim]
    values: Tensor
    rope: Tensor  # [positions, head_dim]: the cosines, then the sines
    group: int  # an index into `Attention.groups`
    writes: bool = True  # otherwise the K and V are an earlier layer's


@dataclass(frozen=True)
class Attention:
    layers: Sequence[AttentionLayer | RecurrentLayer]
    groups: Sequence[AttentionGroup]  # of the layers that have K and V, of which a model needs at least one
    kernels: Kernels

    @cached_property
    def recurrent_layers(self) -> list[RecurrentLayer]:
        return [layer for layer in self.layers if isinstance(layer, RecurrentLayer)]

    @property
    def prefills_in_graphs(self) -> bool:
        return all(group.backend.replays for group in self.groups)

    def prefers_no_graph(self, batch: Batch) -> bool:
        """Latent attention's expanded form cannot run in a graph, since its shapes depend on the contexts' lengths."""
        if not (expansion := self.groups[0].expansion) or not (prefills := self.shape_of(batch).prefills):
            return False
        return expansion.saving(batch.counts[:prefills], batch.lengths[:prefills]) > SAVING_THAT_PAYS_FOR_NO_GRAPH

    def shape_of(self, batch: Batch) -> BatchShape:
        decodes = batch.num_decodes if self.groups[0].decode else 0
        return BatchShape(len(batch.token_ids), len(batch.counts), len(batch.counts) - decodes)

    def plan(self, batch: Batch, graph: BatchShape | None, every_token: bool) -> AttentionInputs[Ints]:
        """The step's inputs, padded for `graph`. Unless `every_token`, the model returns each request's last alone."""
        exact = self.shape_of(batch)
        shape = graph or exact
        last_layer = recurrent = None
        if exact.prefills and not every_token and (graph or exact.tokens > exact.requests):
            decode = None
            if isinstance(last := self.layers[-1], AttentionLayer):
                decode = self.groups[last.group].plan_last_tokens(batch, exact.prefills, shape.requests)
            last_layer = LastLayerInputs(padded(np.cumsum(batch.counts) - 1, shape.requests), decode)
        if self.recurrent_layers:
            recurrent = plan_recurrent(batch, exact.prefills, shape, self.recurrent_layers[0].block_tokens)
        req_ids, positions, rope_positions = batch.req_ids, batch.starts, None  # for each token
        if exact.tokens != exact.requests:
            req_ids = np.repeat(req_ids, batch.counts)
            positions = np.arange(exact.tokens) + np.repeat(positions - batch.first_tokens, batch.counts)
        if batch.rope_offsets is not None:
            rope_positions = padded(positions + np.repeat(batch.rope_offsets, batch.counts), shape.tokens)
        return AttentionInputs(
            req_ids=padded(req_ids, shape.tokens, -1),
            positions=padded(positions, shape.tokens),
            groups=tuple([group.plan(batch, exact.prefills, shape, bool(graph)) for group in self.groups]),
            last_layer=last_layer,
            recurrent=recurrent,
            rope_positions=rope_positions,
        )

    def for_step(self, batch: Batch, graph: BatchShape | None, inputs: AttentionInputs[Tensor]) -> "StepAttention":
        """`inputs` are what `plan` made, on the device."""
        prefills = self.shape_of(batch).prefills
        req_ids, query_starts, lengths = [], [], []  # a graph is replayed for other batches, so it gets only bounds
        max_queries, max_length = graph.tokens if graph else 0, self.groups[0].slot_tokens
        if prefills and not graph:
            req_ids, lengths = batch.req_ids[:prefills].tolist(), batch.lengths[:prefills].tolist()
            query_starts = [0, *np.cumsum(batch.counts[:prefills]).tolist()]
            max_queries, max_length = int(batch.counts.max()), max(lengths)
        spans = [
            Spans(req_ids, query_starts, lengths, max_queries, max_length, *prefill, group.window) if prefill else None
            for group, (prefill, _) in zip(self.groups, inputs.groups, strict=True)
        ]
        return StepAttention(self, inputs, spans)


@dataclass(frozen=True)
class StepAttention:
    attention: Attention
    inputs: AttentionInputs[Tensor]
    spans: Sequence[Spans | None]  # for each group; None if the step has no prefills

    def __call__(self, layer: int, qkv: Qkv, scores: Scores | None = None) -> Tensor:
        """Apply RoPE, write K and V to the cache, and attend.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim]. The result is [output rows, heads * head_dim].
        It has no K and V in a layer that reads another's cache.
        """
        attention, inputs, cache = self.attention, self.inputs, self.attention.layers[layer]
        assert isinstance(cache, AttentionLayer)
        if isinstance(qkv, LatentQkv):
            return self._latent(layer, cache, qkv).flatten(1)
        keys, values, rope, index, writes = cache
        group, spans = attention.groups[index], self.spans[index]
        written = (keys, values) if writes else (keys[:, :, :0], values[:, :, :0])
        q = attention.kernels.rope_and_cache(
            qkv, rope, inputs.req_ids, inputs.positions, *written, inputs.rope_positions
        )
        if (last := self._last_layer(layer)) and last.decode:
            return group.attend(q[last.output_rows], keys, values, None, last.decode, True, scores).flatten(1)
        out = group.attend(q, keys, values, spans, inputs.groups[index].decode, spans is not None, scores)
        return self.output_rows(layer, out).flatten(1)

    def _latent(self, layer: int, cache: AttentionLayer, qkv: LatentQkv) -> Tensor:
        """The result is [output rows, heads, value_dim]. The prefills may be expanded, and the rest is absorbed."""
        inputs, kernels, group = self.inputs, self.attention.kernels, self.attention.groups[cache.group]
        spans, decode, last = self.spans[cache.group], inputs.groups[cache.group].decode, self._last_layer(layer)
        q, weights, mixed, first_absorbed = qkv.q, qkv.weights, spans is not None, 0
        absorbs_all = not (last and last.decode) and not self._expansion_passes
        queries = rotate_and_cache(kernels, qkv, cache.rope, inputs.req_ids, inputs.positions, cache.keys, absorbs_all)
        if last and last.decode:
            q, queries, spans, decode = q[last.output_rows], queries[last.output_rows], None, last.decode
        if spans and group.expansion and self._expansion_passes:
            out = group.expansion.attend(self._expansion_passes, qkv, queries, cache.keys)
            first_absorbed, spans = spans.query_starts[-1], None
            decode = decode._replace(reserve_sms=None) if decode else None  # it follows no prefill kernel now
        else:
            out = q.new_empty(len(q), *weights.to_values.shape[:2])
        if spans or decode:
            if not absorbs_all:
                latent_absorb(q[first_absorbed:], weights.to_keys, weights.q_scale, queries[first_absorbed:])
            attended = group.attend(queries, cache.keys, cache.values, spans, decode, mixed)
            kernels.latent_to_values(attended[first_absorbed:], weights.to_values, out[first_absorbed:])
        return out[last.output_rows] if last and not last.decode else out

    @cached_property
    def _expansion_passes(self) -> list[ExpansionPass]:
        """A model with latent attention has one group. In a graph, the spans have no lists."""
        spans, expansion = self.spans[0], self.attention.groups[0].expansion
        return expansion.plan(spans) if expansion and spans and spans.lengths else []

    def gated_delta(
        self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GatedDeltaWeights
    ) -> Tensor:
        """A Gated DeltaNet layer between its projections: the convolution, the gated delta rule and the gated norm.

        `qkv` is [tokens, 2 * k_heads * k_dim + v_heads * v_dim], `z` is [tokens, v_heads * v_dim], and `b` and `a` are
        [tokens, v_heads]. Each may be a slice of a wider tensor's columns. The result is [output rows, z's width].
        """
        inputs, recurrent = self.inputs, self.attention.layers[layer]
        assert isinstance(recurrent, RecurrentLayer)
        assert inputs.recurrent
        out = recurrent(Projections(qkv, z, b, a), weights, inputs.req_ids, inputs.positions, inputs.recurrent)
        return self.output_rows(layer, out)

    def output_rows(self, layer: int, x: Tensor) -> Tensor:
        """The rows of x that go on after this layer's attention: all, but in the last layer only those to sample."""
        return x[last.output_rows] if (last := self._last_layer(layer)) else x

    def for_every_token(self) -> Self:
        """The same attention, with a last layer that returns every row."""
        return replace(self, inputs=self.inputs._replace(last_layer=None))

    def _last_layer(self, layer: int) -> LastLayerInputs[Tensor] | None:
        return self.inputs.last_layer if layer == len(self.attention.layers) - 1 else None
