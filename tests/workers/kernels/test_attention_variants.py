"""Capped scores, sinks, heads of 512 and latent attention in the Triton kernels, against plain torch.

Without a GPU, test_interpreter.py runs these tests.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import (
    HALF,
    INTERPRETED,
    assert_near,
    exact_attention,
    filled_cache,
    ints,
    randn,
    spans_of,
)
from vattn.workers.attention.backend import Scores
from vattn.workers.attention.triton_prefill import TritonPrefill
from vattn.workers.kernels.capabilities import HOPPER_KERNELS
from vattn.workers.transfer import upload_nested

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
VARIANTS = {  # heads, KV heads, a key's size, its part before the value, the cap, and whether there are sinks
    "plain": (6, 2, 40, 0, None, False),
    "capped": (2, 1, 256, 0, 1.5, False),
    "sinks": (16, 2, 64, 0, None, True),
    "wide": (2, 1, 512, 0, None, False),
    "latent": (3, 1, 48, 16, None, False) if INTERPRETED else (20, 1, 576, 64, None, False),
    "latent, in parts": (34, 1, 48, 16, None, False) if INTERPRETED else (128, 1, 576, 64, None, False),
}


@pytest.fixture(autouse=True)
def without_hopper_kernels():
    token = HOPPER_KERNELS.set(False)
    yield
    HOPPER_KERNELS.reset(token)


@pytest.fixture(params=VARIANTS)
def variant(request):
    """Requests of which the last two share a prefix of 64 tokens."""
    torch.manual_seed(0)
    heads, kv_heads, dim, rope_dim, softcap, has_sinks = VARIANTS[request.param]
    lengths = [2, 21, 130 if INTERPRETED else 3000, 77]
    cache, req_ids = filled_cache(lengths, kv_heads, dim, HALF)
    with cache:
        keys, values = cache.keys[1], cache.keys[1][..., rope_dim:] if rope_dim else cache.values[1]
        for plane in keys, values:
            plane[req_ids[3], :64] = plane[req_ids[2], :64]
        sinks = 3 + randn(heads, dtype=torch.float32) if has_sinks else None
        scores = Scores(softcap, sinks) if softcap or has_sinks else None
        yield heads, rope_dim, keys, values, replace(spans_of(req_ids, [1] * 4, lengths, keys.shape[1]), scores=scores)


@pytest.mark.parametrize("window", [None, 19])
def test_prefill_with_spans_of_padding(variant, window):
    heads, _, keys, values, spans = variant
    counts = [2, 21, 1, 5] if INTERPRETED else [2, 21, 700, 5]
    spans = replace(spans_of(spans.req_ids, counts, spans.lengths, keys.shape[1]), window=window, scores=spans.scores)
    q = randn(sum(counts) + 3, heads, keys.shape[3], dtype=HALF)
    want = exact_attention(q, keys, values, spans)
    if window:  # what lies before it may be unmapped
        for plane in keys, values:
            plane[spans.req_ids[3], : 77 - 5 - window + 1] = torch.nan
    tables = {
        name: ints([*(table := getattr(spans, name).tolist()), 0 if name == "seqused_k" else table[-1]])
        for name in ("cu_seqlens_q", "cu_seqlens_k", "seqused_k")
    }
    assert_near(TritonPrefill().attend(q, keys, values, replace(spans, **tables))[:-3], want[:-3])


@pytest.mark.parametrize("prefixes", [[], [(64, np.array([2, 3]))]])
def test_decode_in_one_segment_and_in_several(variant, prefixes):
    from vattn.workers.attention.decode import SplitKvDecode

    heads, rope_dim, keys, values, spans = variant
    q = randn(4, heads, keys.shape[3], dtype=HALF)
    decode = SplitKvDecode(heads, HALF, keys, 3 if INTERPRETED else 132, bool(spans.scores), rope_dim)
    tables = decode.plan(np.array(spans.req_ids), np.array(spans.lengths), prefixes, 4)
    assert tables.merges.any()
    out = q.new_empty(4, heads, values.shape[3])
    decode(q, keys, values, out, upload_nested(q.device, tables), scores=spans.scores)
    assert_near(out, exact_attention(q, keys, values, spans))


def test_decode_with_drafts(variant):
    from vattn.workers.speculation.attention_gpu import DraftsDecode

    heads, rope_dim, keys, values, spans = variant
    q, req_ids, lengths = randn(8, heads, keys.shape[3], dtype=HALF), spans.req_ids, spans.lengths
    decode = DraftsDecode(heads, HALF, keys, 3 if INTERPRETED else 132, 1, bool(spans.scores), rope_dim)
    tables = decode.plan(np.repeat(req_ids, 2), np.repeat(lengths, 2) - [1, 0] * 4, [], 8)
    out = q.new_empty(8, heads, values.shape[3])
    decode(q, keys, values, out, upload_nested(q.device, tables), scores=spans.scores)
    spans = replace(spans_of(req_ids, [2] * 4, lengths, keys.shape[1]), scores=spans.scores)
    assert_near(out, exact_attention(q, keys, values, spans))
