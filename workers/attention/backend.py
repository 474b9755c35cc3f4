"""What an attention back end is given and must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Scores(NamedTuple):
    """What a layer does to its scaled attention scores before the softmax."""

    softcap: float | None = None  # each score becomes softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads] in float32: one more score for each head, whose value is zero


@dataclass(frozen=True)
class Spans:
    """The requests that a back end runs in one step. A span is one request's run of queries.

    Request i has the queries query_starts[i]:query_starts[i + 1], which are the last of its lengths[i] tokens.
    """

    req_ids: list[int]
    query_starts: list[int]
    lengths: list[int]
    max_queries: int
    max_length: int
    # The same on the device, in int32, under flash-attn's names. cu_seqlens_k holds each slot's first row.
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    seqused_k: Tensor
    # In a sliding layer a query sees this many tokens, its own included. The tiles before the first query's window may
    # be unmapped, so cu_seqlens_k and seqused_k leave them out.
    window: int | None = None
    scores: Scores | None = None  # None in most models


class AttentionBackend(ABC):
    tile = 1
    """The kernel may read each request's K and V up to the next multiple of this many tokens, and no further."""

    slides = False
    """The kernel respects `spans.window`. Otherwise a model with sliding layers is refused."""

    adjusts_scores = False
    """The kernel respects `spans.scores`. Otherwise a model with capped scores or attention sinks is refused."""

    reads_latents = False
    """The kernel takes values that are the last dimensions of the keys. Otherwise latent attention is refused."""

    replays = False
    """The kernel can run in a CUDA graph: it reads only the spans' tensors, and skips spans that have no queries.

    In a graph the lists are empty, and `max_queries` and `max_length` are only upper bounds. The lists are also empty
    where a slot holds several spans, as in latent attention's prefill.
    """

    fp8_head_dims: tuple[int, ...] = ()
    """The kernel reads an FP8 cache with heads of these sizes. For others, it is given dequantised copies."""

    @abstractmethod
    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
        """Causal attention, scaled by 1/sqrt(head_dim).

        q and the result are [tokens, heads, head_dim]; rows after the last span do not matter.
        keys and values are [slots, max_tokens, kv_heads, head_dim], and already hold the new tokens.
        With latent attention, the result's heads are as narrow as the values'.
        """
