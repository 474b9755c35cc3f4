"""csrc/wide_prefill.cu and csrc/wide_decode.cu: heads of 512, and latent attention's absorbed form."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import DEVICE, exact_attention, filled_cache, randn, spans_of
from tests.workers.kernels.test_hopper import BF16, F16, assert_near
from vattn.workers.attention.choice import choose_backend
from vattn.workers.attention.decode import SplitKvDecode
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.transfer import upload_nested

pytestmark = pytest.mark.gpu
LENGTHS = [2, 130, 1000, 1024, 77, 700, 9, 4100]
SHAPES = {  # heads, KV heads, the keys' part before the value, the type and the layout
    "gemma 4": (16, 2, 0, BF16, "interleaved"),
    "glm": (20, 1, 64, BF16, "interleaved"),
    "deepseek": (128, 1, 64, F16, "per-layer"),
}


@pytest.fixture(params=SHAPES)
def layer(request):
    """The heads, K, V, the reqIds and the decode kernel. The requests of 700 tokens or more share their first 650."""
    if not is_hopper(torch.device(DEVICE)):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    heads, kv_heads, rope_dim, dtype, layout = SHAPES[request.param]
    assert isinstance(choose_backend("auto", torch.device(DEVICE), dtype, 512, True, False, rope_dim), HopperPrefill)
    cache, req_ids = filled_cache(LENGTHS, kv_heads, rope_dim + 512, dtype, layout, tile=HopperPrefill.tile)
    with cache:
        keys, values = cache.keys[1], cache.keys[1][..., rope_dim:] if rope_dim else cache.values[1]
        for plane in keys, values:
            for row in 2, 3, 5:
                plane[req_ids[row], :650] = plane[req_ids[7], :650]
        decode = SplitKvDecode(heads, dtype, keys, 132, rope_dim=rope_dim)
        assert decode._wide
        yield heads, keys, values, req_ids, decode


def test_prefill_of_ragged_spans_with_windows_and_padding(layer):
    heads, keys, values, req_ids, _ = layer
    counts = [2, 130, 257, 64, 1, 700, 9, 300]
    q = 2 * randn(sum(counts) + 3, heads, keys.shape[3], dtype=keys.dtype)
    spans = spans_of(req_ids, counts, LENGTHS, keys.shape[1])
    padded = spans_of([*req_ids, 0, 0], [*counts, 0, 0], [*LENGTHS, 0, 0], keys.shape[1])
    for window in None, 50:
        got = HopperPrefill().attend(q, keys, values, replace(padded, window=window))
        assert_near(got[:-3], exact_attention(q, keys, values, replace(spans, window=window))[:-3])


def test_decode_with_a_shared_prefix_a_window_or_neither(layer):
    heads, keys, values, req_ids, decode = layer
    q, spans = 2 * randn(8, heads, keys.shape[3], dtype=keys.dtype), spans_of(req_ids, [1] * 8, LENGTHS, keys.shape[1])
    for prefixes, window in ([], None), ([], 150), ([(650, np.array([2, 3, 5, 7]))], None):
        out = q.new_full((8, heads, 512), torch.nan)
        tables = decode.plan(np.array(req_ids), np.array(LENGTHS), prefixes, 16, window)
        decode(q, keys, values, out, upload_nested(q.device, tables))
        assert_near(out, exact_attention(q, keys, values, replace(spans, window=window)))


def test_both_follow_scores_that_keep_rising_with_decoding_beside_prefill(layer):
    heads, keys, values, req_ids, decode = layer
    req_ids, counts, lengths = [req_ids[n] for n in (3, 2, 7)], [200, 1, 1], [1024, 1000, 4100]
    q = randn(202, heads, keys.shape[3], dtype=keys.dtype)
    q[:, :, 0] = 22
    for req_id, length in zip(req_ids, lengths, strict=True):
        keys[req_id, :length, :, 0] = 0.1 * torch.arange(length, device=DEVICE)[:, None]
    prefills = np.array(counts[:1]), np.array(lengths[:1])
    tables = decode.plan(np.array(req_ids[1:]), np.array(lengths[1:]), [], 4, first_row=200, prefills=prefills)
    spans = spans_of(req_ids[:1], counts[:1], lengths[:1], keys.shape[1])
    for reserve_sms in 0, 1:
        tables.reserve_sms[:] = reserve_sms
        inputs = upload_nested(q.device, tables)
        got = HopperPrefill().attend(q, keys, values, spans, inputs.reserve_sms)
        decode(q, keys, values, got, inputs, mixed=True)
        assert_near(got, exact_attention(q, keys, values, spans_of(req_ids, counts, lengths, keys.shape[1])))
