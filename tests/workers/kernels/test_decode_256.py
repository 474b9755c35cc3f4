"""csrc/decode.cu with heads of 256. Eight of those are divided between two blocks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import DEVICE, HALF, assert_near, exact_attention, filled_cache, randn, spans_of
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.fp8 import FP8
from vattn.workers.kernels.hopper.decode import supports
from vattn.workers.transfer import upload_nested


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "stored", "layout"),
    [
        (24, 4, HALF, "interleaved"),
        (16, 2, HALF, "per-layer"),
        (24, 4, FP8, "interleaved"),
        (16, 8, HALF, "interleaved"),
    ],
)
def test_ragged_lengths_and_a_window(heads, kv_heads, stored, layout):
    from vattn.workers.attention.decode import SplitKvDecode

    if not is_hopper(torch.device(DEVICE)):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    lengths = [1, 15, 16, 17, 8000, 201, 333, 5000]
    cache, req_ids = filled_cache(lengths, kv_heads, 256, stored, layout)
    with cache:
        q, keys, values = randn(8, heads, 256, dtype=HALF), cache.keys[1], cache.values[1]
        assert supports(heads, HALF, keys)
        decode, spans = SplitKvDecode(heads, HALF, keys, 132), spans_of(req_ids, [1] * 8, lengths, keys.shape[1])
        for window, padded_requests in (None, 8), (150, 8), (128, 32):  # the last splits no request
            out = torch.full_like(q, torch.nan)
            tables = decode.plan(np.array(req_ids), np.array(lengths), [], padded_requests, window)
            decode(q, keys, values, out, upload_nested(q.device, tables))
            assert_near(out, exact_attention(q, keys, values, replace(spans, window=window)))
