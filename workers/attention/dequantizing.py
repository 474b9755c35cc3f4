"""Lets a back end without FP8 read an FP8 cache: one layer's K and V at a time are dequantised to a scratch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vattn.kvmem.geometry import round_up
from vattn.workers.attention.backend import AttentionBackend, Spans
from vattn.workers.kernels.capabilities import has_fp8
from vattn.workers.kernels.dispatch import fp8_kernels_for
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.transfer import upload

SMALLEST_SCRATCH = 128 << 20  # bytes; with less, short spans would take many calls


@dataclass(frozen=True)
class _Pass:
    """Neighbouring spans that fit the scratch together."""

    queries: slice
    sources: Tensor  # [spans, 3]: reqId, first token, tokens
    spans: Spans  # within the scratch
    slot_tokens: int


class Dequantizing(AttentionBackend):
    def __init__(self, inner: AttentionBackend, longest: int) -> None:
        """`longest` is the most tokens that a span's queries see."""
        self._inner, self._longest = inner, round_up(longest, inner.tile)
        self.slides = inner.slides
        # By window. A step's layers share them, and the tensor of the spans' lengths tells one step from the next.
        self._plans: dict[int | None, tuple[Tensor, list[_Pass]]] = {}

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
        heads = keys.shape[2:]
        room = max(self._longest, SMALLEST_SCRATCH // (2 * heads.numel() * q.element_size()))
        if spans.window not in self._plans or self._plans[spans.window][0] is not spans.seqused_k:
            self._plans[spans.window] = spans.seqused_k, list(self._passes(spans, room))
        passes = self._plans[spans.window][1]
        # On a GPU the scratch always has its full size, so the warm-up counts it among the activations.
        tokens = room if q.is_cuda else max(len(each.sources) * each.slot_tokens for each in passes)
        scratch = q.new_empty(2, tokens, *heads)

        def run(part: _Pass, queries: Tensor) -> Tensor:
            copies = scratch[:, : len(part.sources) * part.slot_tokens].unflatten(1, (-1, part.slot_tokens)).unbind()
            fp8_kernels_for(q.device).dequantize_cache(keys, values, part.sources, *copies)
            return self._inner.attend(queries, copies[0], copies[1], replace(part.spans, scores=spans.scores))

        if len(passes) == 1:
            return run(passes[0], q)
        out = q.new_empty(q.shape)
        for part in passes:
            out[part.queries] = run(part, q[part.queries])
        return out

    def _passes(self, spans: Spans, room: int) -> Iterator[_Pass]:
        starts, lengths = np.array(spans.query_starts), np.array(spans.lengths)
        counts = np.diff(starts)
        seen = np.minimum(lengths, counts + spans.window - 1) if spans.window else lengths
        sources = np.stack([spans.req_ids, lengths - seen, seen], 1)
        padded, first = -(-seen // self._inner.tile) * self._inner.tile, 0
        while first < len(seen):
            widest = np.maximum.accumulate(padded[first:])
            size = int((widest * np.arange(1, len(widest) + 1) <= room).sum())
            assert size, "a span is longer than the scratch was made for"
            end, slot_tokens = first + size, int(widest[size - 1])
            q_starts, used = starts[first : end + 1] - starts[first], seen[first:end]
            sources_on_device, cu_seqlens_q, cu_seqlens_k, seqused_k = upload(
                spans.cu_seqlens_q.device, sources[first:end], q_starts, np.arange(size + 1) * slot_tokens, used
            )
            within = replace(
                spans,
                req_ids=list(range(size)),
                query_starts=q_starts.tolist(),
                lengths=used.tolist(),
                max_queries=int(counts[first:end].max()),
                max_length=int(used.max()),
                cu_seqlens_q=cu_seqlens_q,
                cu_seqlens_k=cu_seqlens_k,
                seqused_k=seqused_k,
            )
            yield _Pass(slice(int(starts[first]), int(starts[end])), sources_on_device, within, slot_tokens)
            first = end


def for_fp8_cache(
    backend: AttentionBackend, config: WorkerConfig, device: torch.device, head_dim: int, windows: list[int | None]
) -> AttentionBackend:
    """A back end that can read an FP8 cache, for layers with this head size and these windows."""
    if device.type == "cuda" and (not has_fp8(device) or config.dtype == "float32"):
        raise ConfigError(
            "On a GPU, --kv-cache-dtype fp8 needs compute capability 8.9 or more, and --dtype bfloat16 or float16."
        )
    if head_dim in backend.fp8_head_dims:
        return backend
    seen = (window + config.max_num_batched_tokens if window else config.max_model_len for window in windows)
    return Dequantizing(backend, min(max(seen), config.max_model_len))
