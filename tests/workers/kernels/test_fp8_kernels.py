"""Each FP8 kernel against plain torch. Without a GPU, test_interpreter.py runs these tests."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import (
    DEVICE,
    HALF,
    INTERPRETED,
    assert_near,
    decode_shape,
    exact_attention,
    filled_cache,
    ints,
    randn,
    random_weight,
    spans_of,
)
from vattn.workers.attention import dequantizing
from vattn.workers.attention.choice import BUILT_IN
from vattn.workers.kernels import fp8_reference, reference
from vattn.workers.kernels.fp8 import FP8, MAX_UNQUANTIZED_ROWS, Fp8Weight
from vattn.workers.transfer import upload_nested

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]


@pytest.fixture
def fp8_gpu():
    from vattn.workers.kernels import fp8_gpu

    torch.manual_seed(0)
    return fp8_gpu


def assert_quantized(got, want):
    """Rounding to three bits moves a row by under 3%."""
    torch.testing.assert_close(got.scales, want.abs().amax(1, keepdim=True) / 448, rtol=0.02, atol=1e-20)
    assert ((got.values.float() * got.scales - want).norm(dim=1) <= 0.04 * want.norm(dim=1)).all()


@pytest.mark.parametrize(("rows", "width"), [(19, 4096), (37, 577)])
def test_rows_are_quantized_alone_and_after_a_norm(fp8_gpu, rows, width):
    x, weight = randn(rows, width, dtype=HALF), randn(width, dtype=HALF)
    x[1], x[2] = 0, 1000 * x[2]
    assert_quantized(fp8_gpu.quantize(x), x.float())
    assert_quantized(fp8_gpu.rms_norm_quantize(x, weight, 0.1), reference.rms_norm(x.float(), weight, 0.1))
    x, weight = x[:, 64:], weight[64:]  # as latent attention passes its compressed queries
    assert_quantized(fp8_gpu.rms_norm_quantize(x, weight, 0.1), reference.rms_norm(x.float(), weight, 0.1))


def test_every_fp8_number_is_upcast_exactly(fp8_gpu):
    values = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(FP8).float().nan_to_num(0).view(16, 16)
    weight = Fp8Weight(values.to(FP8), torch.ones(1, 16, device=DEVICE))
    assert torch.equal(fp8_gpu.matmul(torch.eye(16, dtype=HALF, device=DEVICE), weight, None).float(), values.T)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group_size", "biased", "dtype"),
    [
        (1, 128, 2048, 0, False, HALF),
        (11, 74, 200, 0, True, torch.float16),
        (5, 96, 672, 128, False, HALF),
        (17, 160, 576, 0, True, HALF),  # cuBLAS takes this and the next
        (301, 64, 4096, 0, False, torch.float16),
        (33, 74, 200, 0, True, HALF),
        (2100, 160, 160, 32, False, HALF),
    ],
)
def test_matmuls_with_their_fused_epilogues(fp8_gpu, rows, outputs, inputs, group_size, biased, dtype):
    x, weight = randn(rows, inputs, dtype=dtype), random_weight(outputs, inputs, group_size=group_size)
    x, bias = (
        x if rows <= MAX_UNQUANTIZED_ROWS else fp8_reference.quantize(x),
        randn(outputs, dtype=dtype) if biased else None,
    )
    assert_near(fp8_gpu.matmul(x, weight, bias), fp8_reference.matmul(x, weight, bias))
    gated = fp8_reference.matmul(x, weight, bias, gated=True)
    assert_near(fp8_gpu.matmul(x, weight, bias, gated=True), gated)
    if rows > MAX_UNQUANTIZED_ROWS:
        assert_quantized(fp8_gpu.gated_matmul_quantize(x, weight, bias), gated.float())
    got = randn(rows + 1, outputs, dtype=dtype)
    want = got.clone()
    fp8_gpu.matmul(x, weight, bias, residual=got[:rows])
    fp8_reference.matmul(x, weight, bias, residual=want[:rows])
    assert_near(got, want)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (9, 3, 40)])
def test_rope_saturates_what_it_writes(heads, kv_heads, dim):
    from vattn.workers.kernels.gpu import rope_and_cache

    qkv, rope = randn(4, (heads + 2 * kv_heads) * dim, dtype=HALF), randn(16, dim, dtype=torch.float32)
    qkv[1] *= 1000
    req_ids, positions = ints([2, 2, 0, -1]), ints([3, 4, 15, 0])
    got = randn(3, 16, 2, kv_heads, dim, dtype=FP8)
    want = got.cpu().clone()
    rope_and_cache(qkv, rope, req_ids, positions, *got.unbind(2))
    inputs = qkv[:3].float(), rope, req_ids[:3], positions[:3]
    reference.rope_and_cache(*(each.cpu() for each in inputs), *want.unbind(2))
    assert want.float().abs().max() == 448
    assert (got.cpu().float() != want.float()).sum() <= 2  # a tie may go either way


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (16, 16, 64), (9, 3, 40), (4, 1, 256)])
def test_decode_with_ragged_lengths_and_a_shared_prefix(heads, kv_heads, dim):
    from vattn.workers.attention.decode import SplitKvDecode

    heads, kv_heads, sms = decode_shape(heads, kv_heads)
    lengths, prefixes = [1, 64, 65, 400 if INTERPRETED else 5000, 201, 260], [(200, np.arange(3, 6))]
    cache, req_ids = filled_cache(lengths, kv_heads, dim, FP8)
    with cache:
        keys, values, q = cache.keys[1], cache.values[1], randn(8, heads, dim, dtype=HALF)
        for plane in (keys, values):
            for req_id in req_ids[4:]:
                plane[req_id, :200] = plane[req_ids[3], :200]
        spans = spans_of(req_ids, [1] * 6, lengths, keys.shape[1])
        decode = SplitKvDecode(heads, q.dtype, keys, sms)
        for shared, window in (([], 150), (prefixes, None)):
            out = torch.full_like(q, torch.nan)
            tables = decode.plan(np.array(req_ids), np.array(lengths), shared, 8, window)
            decode(q, keys, values, out, upload_nested(q.device, tables))
            assert_near(out[:6], exact_attention(q, keys, values, replace(spans, window=window))[:6])


@pytest.mark.parametrize("name", ["torch-sdpa"] if INTERPRETED else ["flash-attn", "torch-flash"])
def test_prefill_through_the_scratch_in_one_pass_or_several(fp8_gpu, name, monkeypatch):
    if name == "flash-attn":
        pytest.importorskip("flash_attn.cute")
    monkeypatch.setattr(dequantizing, "fp8_kernels_for", lambda _: fp8_gpu)
    monkeypatch.setattr(dequantizing, "SMALLEST_SCRATCH", 0)
    counts, lengths = [2, 130, 257, 64, 3], [2, 130, 1000, 500, 77]
    cache, req_ids = filled_cache(lengths, 3, 64, FP8)
    with cache:
        q, keys, values = randn(sum(counts) + 3, 9, 64, dtype=HALF), cache.keys[1], cache.values[1]
        for longest, window in ((1000, None), (8192, None), (1000, 100)):
            spans = replace(spans_of(req_ids, counts, lengths, keys.shape[1]), window=window)
            got = dequantizing.Dequantizing(BUILT_IN[name](), longest).attend(q, keys, values, spans)
            assert_near(got[:-3], exact_attention(q, keys, values, spans)[:-3])
