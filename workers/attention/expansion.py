"""Latent attention's prefill in the *expanded* form: each head's K and V are computed from the cache, into a scratch.

That costs a matmul for each token of the context, and saves more than half of the arithmetic for each pair of a query
and a key. Any back end can then run the attention. It sees the scratch as one slot, with as many heads as fit there.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.attention.backend import AttentionBackend, Spans
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.attention.latent import LatentQkv, LatentWeights
from vattn.workers.spec.model_shape import LatentShape
from vattn.workers.transfer import INTEGER_TYPES, Ints, upload

SCRATCH_ROWS = 1 << 19  # a row is one head of one token; a step that needs several passes must copy their queries
# The absorbed form's heads are too wide for the fastest kernels, so each of its multiply-adds takes this much longer.
ABSORBED_SLOWDOWN, HOPPER_ABSORBED_SLOWDOWN = 2, 1.2
# A prefill kernel works on tiles of one head's queries, and needs this many of them to keep all of a GPU busy.
QUERY_TILE, TILES_THAT_FILL_A_GPU = 256, 64
# Multiply-adds in one layer. A GPU does this many in about the time that launching a layer without a graph takes.
SAVING_THAT_PAYS_FOR_NO_GRAPH = 10**11


def expanded_dim(latent: LatentShape, rope_dim: int) -> int:
    """Back ends take keys and values of one size, so both are padded to this."""
    return 1 << (max(latent.plain_dim + rope_dim, latent.value_dim) - 1).bit_length()


def _copy_in_words(target: Tensor, source: Tensor) -> None:
    """Torch copies a strided tensor one element at a time, so this makes the elements as wide as both tensors allow."""
    counts = (n for each in (target, source) for n in (each.shape[-1], each.storage_offset(), *each.stride()[:-1]))
    word = INTEGER_TYPES[math.gcd(max(INTEGER_TYPES), target.element_size() * math.gcd(*counts))]
    target.view(word).copy_(source.view(word))


@dataclass(frozen=True)
class ExpansionPass:
    """Some heads of some neighbouring requests, which fit the scratch together."""

    requests: list[tuple[int, int]]  # each one's reqId and length
    queries: slice
    heads: slice
    slot_tokens: int  # the scratch's rows for each head
    spans: Spans


class Expansion:
    def __init__(
        self, backend: AttentionBackend, latent: LatentShape, rope_dim: int, heads: int, max_tokens: int
    ) -> None:
        """`heads` are this rank's, and `max_tokens` is the longest context."""
        self._backend, self._latent, self._rope_dim, self._heads = backend, latent, rope_dim, heads
        self._dim, self._rows = expanded_dim(latent, rope_dim), max(SCRATCH_ROWS, max_tokens + backend.tile)
        is_wide = isinstance(backend, HopperPrefill) and backend.supports(latent.kv_rank, rope_dim, False)
        self._absorbed_slowdown = HOPPER_ABSORBED_SLOWDOWN if is_wide else ABSORBED_SLOWDOWN

    def saving(self, counts: Ints, lengths: Ints) -> float:
        """The multiply-adds that this form saves a layer, for prefills of these sizes. It may be negative.

        Both forms apply the two matrices once for each new token. Expanding an earlier token counts twice, since its
        K and V must also be written and read. Of a very long context only a few heads fit the scratch, and the part
        of a GPU that their passes leave idle counts as work too.
        """
        latent, heads_in_pass = self._latent, np.minimum(self._rows // (lengths + self._backend.tile), self._heads)
        tiles_in_pass = heads_in_pass * np.ceil(counts / QUERY_TILE)
        slowdown = np.clip(TILES_THAT_FILL_A_GPU / tiles_in_pass, 1, self._heads / heads_in_pass)
        for_a_pair = self._absorbed_slowdown * (2 * latent.kv_rank + self._rope_dim) - 2 * self._dim * slowdown
        for_a_token = 2 * latent.kv_rank * (latent.plain_dim + latent.value_dim)
        pairs, earlier_tokens = counts * (lengths - counts / 2), float((lengths - counts).sum())
        return self._heads * (float(pairs @ for_a_pair) - earlier_tokens * for_a_token)

    def plan(self, spans: Spans) -> list[ExpansionPass]:
        """No passes if the absorbed form is the cheaper."""
        starts, lengths = np.array(spans.query_starts), np.array(spans.lengths)
        if self.saving(np.diff(starts), lengths) <= 0:
            return []
        passes, first = list[ExpansionPass](), 0
        while first < len(lengths):
            # A slot has several requests only for a back end that finds them by the spans' tensors.
            fitting = (self._heads * (np.cumsum(lengths[first:]) + self._backend.tile) <= self._rows).sum()
            end = first + (max(int(fitting), 1) if self._backend.replays else 1)
            passes += self._passes_for(spans, first, end)
            first = end
        return passes

    def _passes_for(self, spans: Spans, first: int, end: int) -> Iterator[ExpansionPass]:
        starts, lengths = np.array(spans.query_starts[first : end + 1]), np.array(spans.lengths[first:end])
        requests, counts = list(zip(spans.req_ids[first:end], spans.lengths[first:end], strict=True)), np.diff(starts)
        query_starts, key_starts = starts - starts[0], np.append(0, np.cumsum(lengths))
        tables = upload(spans.seqused_k.device, query_starts, key_starts, lengths)
        within = Spans([], [], [], int(counts.max()), int(lengths.max()), tables[0], tables[1], tables[2])
        if len(requests) == 1:
            within = replace(within, req_ids=[0], query_starts=query_starts.tolist(), lengths=lengths.tolist())
        slot_tokens, queries = int(key_starts[-1]) + self._backend.tile, slice(int(starts[0]), int(starts[-1]))
        for heads in np.array_split(np.arange(self._heads), -(-self._heads // (self._rows // slot_tokens))):
            yield ExpansionPass(requests, queries, slice(int(heads[0]), int(heads[-1]) + 1), slot_tokens, within)

    def attend(self, passes: list[ExpansionPass], qkv: LatentQkv, rotated: Tensor, keys: Tensor) -> Tensor:
        """The result is [tokens, heads, value_dim], of which only the passes' rows are filled in.

        `rotated` is from `rotate_and_cache`. It may replace the same part of those rows of `qkv.q`.
        """
        q, plain_dim, value_dim, end = qkv.q, self._latent.plain_dim, self._latent.value_dim, passes[-1].queries.stop
        # Each form's attention divides by the square root of its keys' size.
        rescale = (self._dim / keys.shape[3]) ** 0.5
        q = F.pad(q, (0, self._dim - q.shape[2])) if q.shape[2] < self._dim else q
        _copy_in_words(q[:end, :, plain_dim : plain_dim + self._rope_dim], rotated[:end, :, : self._rope_dim])
        # On a GPU the scratch always has its full size, so the warm-up counts it among the activations.
        rows = self._rows if q.is_cuda else max(len(range(self._heads)[p.heads]) * p.slot_tokens for p in passes)
        scratch = q.new_empty(2, rows, self._dim)

        def attend_in(part: ExpansionPass, queries: Tensor) -> Tensor:
            k, v = self._expand(part, qkv.weights, rescale, keys, scratch)
            return self._backend.attend(queries, k[None], v[None], part.spans)[:, :, :value_dim]

        if len(passes) == 1:
            return attend_in(passes[0], q).contiguous()
        out = q.new_empty(*q.shape[:2], value_dim)
        for part in passes:
            out[part.queries, part.heads] = attend_in(part, q[part.queries, part.heads].contiguous())
        return out

    def _expand(
        self, part: ExpansionPass, weights: LatentWeights, rescale: float, keys: Tensor, scratch: Tensor
    ) -> tuple[Tensor, Tensor]:
        """K and V as [slot_tokens, heads, dim]. K takes the scales that the queries would have."""
        plain_dim, key_dim = self._latent.plain_dim, self._latent.plain_dim + self._rope_dim
        cached = [keys[req_id, :length, 0] for req_id, length in part.requests]
        rope_keys, latents = (torch.cat(cached) if len(cached) > 1 else cached[0]).tensor_split([self._rope_dim], 1)
        to_keys, to_values = weights.to_keys[part.heads], weights.to_values[part.heads]
        heads, tokens = len(to_keys), len(latents)
        k, v = scratch[:, : heads * part.slot_tokens].unflatten(1, (-1, heads))
        latents, by_head = latents.expand(heads, -1, -1), [each[:tokens].transpose(0, 1) for each in (k, v)]
        by_head[0][:, :, :plain_dim].baddbmm_(latents, to_keys.mT, beta=0, alpha=weights.q_scale * rescale)
        torch.bmm(latents, to_values.mT, out=by_head[1][:, :, : self._latent.value_dim])
        # The values' padding may hold anything, since it reaches only the outputs that are dropped.
        _copy_in_words(k[:tokens, :, plain_dim:key_dim], (rope_keys * rescale)[:, None])
        k[:tokens, :, key_dim:] = 0
        return k, v
