"""Attention for the layers of one cache spec: which kernels run, and what they are given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Scores, Spans
from vattn.workers.attention.expansion import Expansion
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.attention.inputs import DecodeInputs, GroupInputs, PrefillInputs
from vattn.workers.batch import Batch, BatchShape, SharedPrefix
from vattn.workers.transfer import Ints, padded


class Decode(Protocol):
    """Attention for requests with one query each. `SplitKvDecode` explains both methods."""

    def plan(
        self,
        req_ids: Ints,
        lengths: Ints,
        prefixes: Sequence[SharedPrefix],
        padded_requests: int,
        window: int | None = None,
        first_row: int = 0,
        prefills: tuple[Ints, Ints] | None = None,
    ) -> DecodeInputs[Ints]: ...

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        inputs: DecodeInputs[Tensor],
        mixed: bool = False,
        scores: Scores | None = None,
    ) -> None: ...


@dataclass(frozen=True)
class AttentionGroup:
    window: int | None
    slot_tokens: int
    backend: AttentionBackend
    decode: Decode | None  # None on a CPU, where the back end takes the decodes too
    adjusts_scores: bool = False  # whether its layers may give `scores`
    expansion: Expansion | None = None  # with latent attention

    def plan(self, batch: Batch, prefills: int, shape: BatchShape, in_graph: bool) -> GroupInputs[Ints]:
        """The batch's first `prefills` rows go to the back end. A graph runs decode even for a step that has none."""
        req_ids, counts, lengths = batch.req_ids, batch.counts, batch.lengths
        prefill = self._plan_prefill(batch, prefills, shape.prefills) if prefills else None
        if not self.decode or (prefills == len(counts) and not in_graph):
            return GroupInputs(prefill, None)
        overlaps = prefills and type(self.backend) is HopperPrefill  # a subclass may launch other kernels in between
        decode = self.decode.plan(
            req_ids[prefills:],
            lengths[prefills:],
            batch.shared_prefixes,
            shape.requests,
            self.window,
            first_row=sum(counts[:prefills].tolist()),
            prefills=(counts[:prefills], lengths[:prefills]) if overlaps else None,
        )
        return GroupInputs(prefill, decode)

    def plan_last_tokens(self, batch: Batch, prefills: int, padded_requests: int) -> DecodeInputs[Ints] | None:
        """For the last layer, where every request has one query, its last token's."""
        if not self.decode:
            return None
        prefixes = [SharedPrefix(length, rows + prefills) for length, rows in batch.shared_prefixes]
        return self.decode.plan(batch.req_ids, batch.lengths, prefixes, padded_requests, self.window)

    def attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: Spans | None,
        decode: DecodeInputs[Tensor] | None,
        mixed: bool,
        scores: Scores | None = None,
    ) -> Tensor:
        """q and the result are [tokens, heads, head_dim]. `mixed` says that the step has prefills."""
        if spans and scores:
            spans = replace(spans, scores=scores)
        if not spans:
            out = q.new_empty(*q.shape[:2], values.shape[3])
        elif decode and decode.reserve_sms is not None:
            assert isinstance(self.backend, HopperPrefill)
            out = self.backend.attend(q, keys, values, spans, decode.reserve_sms)
        else:
            out = self.backend.attend(q, keys, values, spans).contiguous()
        if decode and self.decode:
            self.decode(q, keys, values, out, decode, mixed, scores)
        return out

    def _plan_prefill(self, batch: Batch, prefills: int, padded_prefills: int) -> PrefillInputs[Ints]:
        starts, lengths, tile = batch.starts[:prefills], batch.lengths[:prefills], self.backend.tile
        query_starts = np.append(0, np.cumsum(batch.counts[:prefills]))
        slot_starts = batch.req_ids[:prefills] * self.slot_tokens
        before_window = np.maximum(starts - self.window + 1, 0) // tile * tile if self.window else 0
        return PrefillInputs(
            cu_seqlens_q=padded(query_starts, padded_prefills + 1, query_starts[-1]),
            cu_seqlens_k=padded(slot_starts + before_window, padded_prefills + 1, slot_starts[-1] + lengths[-1]),
            seqused_k=padded(lengths - before_window, padded_prefills),
        )
