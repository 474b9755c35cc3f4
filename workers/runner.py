"""Runs a batch through the model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vattn.workers.attention.backend import Spans
from vattn.workers.attention.decode_plan import plan_decode
from vattn.workers.attention.step import Attention, StepAttention, Window, named_for, tables_of
from vattn.workers.batch import SAMPLED, Batch
from vattn.workers.graphs import Graphs
from vattn.workers.models.loader import Model
from vattn.workers.transfer import Ints, upload


class Runner:
    def __init__(self, model: Model, attention: Attention, graph_rows: int) -> None:
        """Batches of up to `graph_rows` single tokens run as CUDA graphs."""
        self.model: Model | None = model  # None while the worker sleeps
        self._attention = attention
        slots, self._slot_tokens = attention.keys[0].shape[:2]
        self._device = attention.ropes[0].device
        self._windows = list(dict.fromkeys(attention.windows))
        self.last_tokens = torch.zeros(slots, dtype=torch.int64, device=self._device)  # by reqId; the sampler's
        self.graphs = Graphs(self._forward, graph_rows, model.vocabulary.embedding) if graph_rows else None

    def run(self, batch: Batch, every_token: bool = False, graph_rows: int | None = None) -> Tensor:
        """The hidden state of each row's last token, or of every token; perhaps followed by padding."""
        decode = self._attention.decode
        spans = len(batch.counts) - (batch.singles if decode else 0)
        if self.graphs and not spans:
            graph_rows = graph_rows or self.graphs.padded(batch.singles)
        ends, lengths = np.cumsum(batch.counts), batch.starts + batch.counts
        arrays: dict[str, Ints] = {
            "token_ids": batch.token_ids,
            "req_ids": np.repeat(batch.req_ids, batch.counts),
            "positions": np.arange(len(batch.token_ids)) + np.repeat(lengths - ends, batch.counts),
        }
        if graph_rows:
            padding = np.zeros(graph_rows - batch.singles, np.int64)
            arrays = {name: np.concatenate([array, padding - (name == "req_ids")]) for name, array in arrays.items()}
        if decode and (rows := graph_rows or batch.singles):
            for window in self._windows:
                arrays |= self._plan(window, batch.req_ids[spans:], lengths[spans:], batch.prefixes, rows)
        if self.graphs and graph_rows:
            return self.graphs.run(graph_rows, arrays)
        if not spans:
            return self._forward(upload(arrays, self._device))

        last_layer = None
        if not every_token and len(batch.token_ids) > len(ends):
            prefixes = [(length, rows + spans) for length, rows in batch.prefixes]
            tables = (
                self._plan(self._attention.windows[-1], batch.req_ids, lengths, prefixes, len(ends)) if decode else {}
            )
            last_layer = upload(tables | {"kept": ends - 1}, self._device)
        req_ids, query_starts, lengths = batch.req_ids[:spans], np.append(0, ends[:spans]), lengths[:spans]
        arrays["q"] = query_starts
        for window in self._windows:
            arrays |= self._key_rows(window, req_ids, batch.starts[:spans], lengths)
        inputs = upload(arrays, self._device)
        on_host = (req_ids.tolist(), query_starts.tolist(), lengths.tolist())
        longest = int(batch.counts.max()), int(lengths.max())
        by_window = {}
        for window in self._windows:
            keys = tables_of(window, inputs)
            by_window[window] = Spans(*on_host, *longest, inputs["q"], keys["k"], keys["used"], window)
        return self._forward(inputs, by_window, last_layer)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.model
        return self.model.vocabulary.logits(hidden)

    def _plan(
        self, window: Window, req_ids: Ints, lengths: Ints, prefixes: Sequence[tuple[int, Ints]], rows: int
    ) -> dict[str, Ints]:
        shape = self._attention.decode[window].shape
        return named_for(window, plan_decode(shape, req_ids, lengths, prefixes, rows, window))

    def _key_rows(self, window: Window, req_ids: Ints, starts: Ints, lengths: Ints) -> dict[str, Ints]:
        """Where each span's keys begin in the cache, and how many they are."""
        tile, slot_starts = self._attention.backend.tile, req_ids * self._slot_tokens
        skipped = np.maximum(starts - window + 1, 0) // tile * tile if window else 0
        firsts = np.append(slot_starts + skipped, slot_starts[-1] + lengths[-1])
        return named_for(window, {"k": firsts, "used": lengths - skipped})

    def _forward(
        self,
        inputs: dict[str, Tensor],
        spans: dict[Window, Spans] | None = None,
        last_layer: dict[str, Tensor] | None = None,
    ) -> Tensor:
        given = inputs["token_ids"]
        token_ids = torch.where(given == SAMPLED, self.last_tokens[inputs["req_ids"]], given)
        assert self.model
        return self.model.forward(token_ids, StepAttention(self._attention, spans or {}, inputs, last_layer))
