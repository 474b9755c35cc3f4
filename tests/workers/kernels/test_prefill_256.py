"""csrc/prefill.cu with heads of 256, for which it has other tiles and keeps the queries in shared memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import DEVICE, exact_attention, filled_cache, randn, spans_of
from tests.workers.kernels.test_hopper import BF16, F16, assert_near
from vattn.workers.attention.choice import choose_backend
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.transfer import upload_nested

pytestmark = pytest.mark.gpu


@pytest.fixture
def backend():
    if not is_hopper(torch.device(DEVICE)):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    chosen = choose_backend("auto", torch.device(DEVICE), BF16, 256, sliding=True)
    assert isinstance(chosen, HopperPrefill)
    return chosen


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dtype", "layout"),
    [(24, 4, BF16, "interleaved"), (16, 2, BF16, "interleaved"), (2, 1, F16, "per-layer")],
)
def test_ragged_spans_with_windows_and_padding(backend, heads, kv_heads, dtype, layout):
    counts, lengths = [2, 130, 257, 64, 1, 1500, 33, 700], [2, 130, 1000, 1024, 77, 1500, 96, 8100]
    cache, req_ids = filled_cache(lengths, kv_heads, 256, dtype, layout, tile=backend.tile)
    with cache:
        q, keys, values = 2 * randn(sum(counts) + 3, heads, 256, dtype=dtype), cache.keys[1], cache.values[1]
        spans = spans_of(req_ids, counts, lengths, keys.shape[1])
        padded = spans_of([*req_ids, 0, 0], [*counts, 0, 0], [*lengths, 0, 0], keys.shape[1])
        for window in (None, 50, 300):
            got = backend.attend(q, keys, values, replace(padded, window=window))
            assert_near(got[:-3], exact_attention(q, keys, values, replace(spans, window=window))[:-3])


def test_a_graph_replays_it_for_other_spans_with_decoding_beside_it(backend):
    from vattn.workers.attention.decode import SplitKvDecode

    lengths = [700, 300, 8000, 7001, 5]
    cache, req_ids = filled_cache(lengths, 4, 256, BF16, tile=backend.tile)
    with cache:
        q, keys, values = randn(203, 24, 256, dtype=BF16), cache.keys[1], cache.values[1]
        decode, spans = (
            SplitKvDecode(24, BF16, keys, 132),
            spans_of(req_ids[:2], [100, 100], lengths[:2], keys.shape[1]),
        )
        prefills = np.array([100, 100]), np.array(lengths[:2])
        tables = decode.plan(np.array(req_ids[2:]), np.array(lengths[2:]), [], 4, first_row=200, prefills=prefills)
        inputs = upload_nested(q.device, tables)

        def attend():
            out = backend.attend(q, keys, values, spans, inputs.reserve_sms)
            decode(q, keys, values, out, inputs, mixed=True)
            return out

        attend()  # compiles
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = attend()
        for first in (100, 2, 197):
            q.normal_()
            spans.cu_seqlens_q[1] = first
            graph.replay()
            whole = spans_of(req_ids, [first, 200 - first, 1, 1, 1], lengths, keys.shape[1])
            assert_near(got, exact_attention(q, keys, values, whole))
