"""Runs a batch through the model."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vattn.workers.attention.backend import Spans
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.attention.step import Attention, StepAttention, Window, named_for, tables_of
from vattn.workers.batch import SAMPLED, Batch
from vattn.workers.execution.graphs import Graphs, GraphShape
from vattn.workers.execution.loader import Model
from vattn.workers.transfer import Ints, padded, upload

LAST = "last layer's "  # begins the names of its own tables
OnHost = tuple[list[int], list[int], list[int], int, int]  # the first fields of `Spans`


class Runner:
    def __init__(self, model: Model, attention: Attention, graph_rows: int, graph_tokens: int) -> None:
        """Batches of up to `graph_rows` requests and `graph_tokens` tokens may run as CUDA graphs."""
        self.model: Model | None = model  # None while the worker sleeps
        self._attention = attention
        slots, self._slot_tokens = attention.keys[0].shape[:2]
        self._device = attention.ropes[0].device
        self._windows = list(dict.fromkeys(attention.windows))
        self.last_tokens = torch.zeros(slots, dtype=torch.int64, device=self._device)  # by reqId; the sampler's
        graph_tokens = graph_tokens if attention.backend.replays else 0
        self.graphs = Graphs(graph_rows, graph_tokens, model.vocabulary.embedding) if graph_rows else None

    def run(self, batch: Batch, every_token: bool = False, graph: GraphShape | None = None) -> Tensor:
        """The hidden state of each row's last token, or of every token; perhaps followed by padding."""
        spans = len(batch.counts) - (batch.singles if self._attention.decode else 0)
        exact = GraphShape(len(batch.token_ids), len(batch.counts), spans)
        if self.graphs and not (spans and every_token):
            graph = graph or self.graphs.holding(exact)
        shape = graph or exact
        ends, lengths = np.cumsum(batch.counts), batch.starts + batch.counts
        query_starts = np.append(0, ends[:spans])
        arrays: dict[str, Ints] = {
            "token_ids": padded(batch.token_ids, shape.tokens),
            "req_ids": padded(np.repeat(batch.req_ids, batch.counts), shape.tokens, -1),
            "positions": padded(np.arange(exact.tokens) + np.repeat(lengths - ends, batch.counts), shape.tokens),
        }
        if graph or spans < exact.rows:
            singles = (batch.req_ids[spans:], lengths[spans:], batch.prefixes, shape.rows, int(query_starts[-1]))
            overlap = spans and type(self._attention.backend) is HopperPrefill  # a subclass may launch more
            for window in self._windows:
                arrays |= self._plan(window, *singles, (batch.counts[:spans], lengths[:spans]) if overlap else None)
        if spans:
            arrays["q"] = padded(query_starts, shape.spans + 1, query_starts[-1])
            for window in self._windows:
                arrays |= self._key_rows(window, batch.req_ids[:spans], batch.starts[:spans], lengths[:spans], shape)
            if not every_token and (graph or exact.tokens > exact.rows):
                arrays |= self._last_layer(batch, spans, shape.rows)
        if self.graphs and graph:
            bounds: OnHost = ([], [], [], graph.tokens, self._slot_tokens)
            return self.graphs.run(graph, arrays, functools.partial(self._forward, bounds))
        lists = (batch.req_ids[:spans].tolist(), query_starts.tolist(), lengths[:spans].tolist())
        return self._forward((*lists, int(batch.counts.max()), max(lists[2], default=0)), upload(arrays, self._device))

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.model
        return self.model.vocabulary.logits(hidden)

    def _plan(
        self,
        window: Window,
        req_ids: Ints,
        lengths: Ints,
        prefixes: Sequence[tuple[int, Ints]],
        rows: int,
        first_row: int = 0,
        prefill: tuple[Ints, Ints] | None = None,
    ) -> dict[str, Ints]:
        decode = self._attention.decode.get(window)
        tables = decode.plan(req_ids, lengths, prefixes, rows, window, first_row, prefill) if decode else {}
        return named_for(window, tables)

    def _key_rows(
        self, window: Window, req_ids: Ints, starts: Ints, lengths: Ints, shape: GraphShape
    ) -> dict[str, Ints]:
        """Where each span's keys begin in the cache, and how many they are."""
        tile, slot_starts = self._attention.backend.tile, req_ids * self._slot_tokens
        skipped = np.maximum(starts - window + 1, 0) // tile * tile if window else 0
        firsts = padded(slot_starts + skipped, shape.spans + 1, slot_starts[-1] + lengths[-1])
        return named_for(window, {"k": firsts, "used": padded(lengths - skipped, shape.spans)})

    def _last_layer(self, batch: Batch, spans: int, rows: int) -> dict[str, Ints]:
        """There each request has one query, its last token's."""
        prefixes = [(length, members + spans) for length, members in batch.prefixes]
        tables = self._plan(self._attention.windows[-1], batch.req_ids, batch.starts + batch.counts, prefixes, rows)
        tables["kept"] = padded(np.cumsum(batch.counts) - 1, rows)
        return {LAST + name: table for name, table in tables.items()}

    def _forward(self, on_host: OnHost, inputs: dict[str, Tensor]) -> Tensor:
        spans = {}
        for window in self._windows if "q" in inputs else ():
            keys = tables_of(window, inputs)
            spans[window] = Spans(*on_host, inputs["q"], keys["k"], keys["used"], window)
        last_layer = {name.removeprefix(LAST): table for name, table in inputs.items() if name.startswith(LAST)}
        given = inputs["token_ids"]
        token_ids = torch.where(given == SAMPLED, self.last_tokens[inputs["req_ids"]], given)
        assert self.model
        return self.model.forward(token_ids, StepAttention(self._attention, spans, inputs, last_layer or None))
