"""Each Triton kernel against plain torch. Without a GPU, test_interpreter.py runs these tests."""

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
    spans_of,
)
from vattn.workers.attention.choice import BUILT_IN
from vattn.workers.kernels import reference
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.norm_operands import NormedQkv, SumOfNorms
from vattn.workers.transfer import upload_nested

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]


@pytest.fixture
def gpu():
    from vattn.workers.kernels import gpu

    torch.manual_seed(0)
    return gpu


@pytest.mark.parametrize(("rows", "width", "dtype"), [(3, 4096, HALF), (37, 577, torch.float32)])
def test_norm_and_activation(gpu, rows, width, dtype):
    x, weight = randn(rows, width, dtype=dtype), randn(width, dtype=dtype)
    assert_near(gpu.rms_norm(x, weight, 0.1), reference.rms_norm(x, weight, 0.1))
    gate_up = randn(rows, 2 * width, dtype=dtype)
    assert_near(gpu.rms_norm(gate_up[:, width:], weight, 0.1), reference.rms_norm(gate_up[:, width:], weight, 0.1))
    assert_near(gpu.silu_mul(gate_up), reference.silu_mul(gate_up))
    assert_near(gpu.gelu_mul(gate_up), reference.gelu_mul(gate_up))
    assert_near(gpu.sigmoid_mul(gate_up[:, width:], x), reference.sigmoid_mul(gate_up[:, width:], x))


@pytest.mark.parametrize(("count", "rows", "width", "dtype"), [(4, 3, 4096, HALF), (1, 37, 577, torch.float32)])
def test_a_norm_first_adds_partial_sums_to_its_input(gpu, count, rows, width, dtype):
    x, weight, partial_sums = (randn(*shape, width, dtype=dtype) for shape in ((rows,), (), (count, rows)))
    whole = x + partial_sums.float().sum(0)
    for kernels in (gpu, reference):
        changed = x.clone()
        assert_near(kernels.rms_norm(changed, weight, 0.1, partial_sums), reference.rms_norm(whole, weight, 0.1))
        assert_near(changed, whole)


@pytest.mark.parametrize(("rows", "width", "dtype"), [(3, 2816, HALF), (5, 577, torch.float32)])
def test_norms_that_are_added_to_the_residual_or_to_each_other(gpu, rows, width, dtype, monkeypatch):
    monkeypatch.setattr("vattn.workers.kernels.triton_ops.norm.MAX_ROWS_FOR_EARLY_LOADS", 4)
    x, update, other = (randn(*count, rows, width, dtype=dtype) for count in ((), (3,), (1,)))
    weight, next_weights = randn(width, dtype=dtype), randn(3, width, dtype=torch.float32)
    total, scale = x + reference.rms_norm(update.float().sum(0), weight, 0.1), torch.tensor([0.3], device=DEVICE)
    for kernels in gpu, reference:
        changed = x.clone()
        assert kernels.add_norm(changed, update, weight, 0.1) is None
        assert_near(changed, total)
        normed = kernels.add_norm(changed := x.clone(), update, weight, 0.1, scale, next_weights)
        assert_near(changed, 0.3 * total)
        assert_near(normed.flatten(0, 1), torch.cat([reference.rms_norm(0.3 * total, w, 0.1) for w in next_weights]))
        both = SumOfNorms(update, weight, 3 * other, next_weights[0])
        kernels.add_norm(changed := x.clone(), both, next_weights[1], 0.1)
        summed = total - x + reference.rms_norm(3 * other[0].float(), next_weights[0], 0.1)
        assert_near(changed, x + reference.rms_norm(summed, next_weights[1], 0.1))


@pytest.mark.parametrize(("vocabulary", "dtype"), [(9000, HALF), (300, torch.float32)])
def test_capped_logits(gpu, vocabulary, dtype):
    logits = 20 * randn(3, vocabulary, dtype=dtype)
    logits[0, :2] = torch.tensor([-1e3, 1e3])
    for kernels in gpu, reference:
        kernels.cap_logits(changed := logits.clone(), 30)
        assert_near(changed, 30 * torch.tanh(logits.float() / 30))


@pytest.mark.parametrize(("vocabulary", "dtype"), [(50257, HALF), (300, torch.float32)])
def test_the_max_logit_is_the_first_of_its_equals_and_shows_a_nan(gpu, vocabulary, dtype):
    logits = randn(6, vocabulary + 3, dtype=dtype)[:, :vocabulary]
    logits[1, [7, 199, vocabulary - 1]], logits[2, -1], logits[3, :-5] = 9, 9, -torch.inf
    logits[4, 200], logits[5] = torch.nan, -torch.inf
    max_logits, tokens = gpu.max_logit(logits)
    assert tokens[:4].tolist() == logits[:4].cpu().argmax(-1).tolist()
    assert max_logits[:4].tolist() == logits[:4].amax(-1).tolist()
    assert not max_logits[4:].isfinite().any()
    assert 0 <= tokens.min() <= tokens.max() < vocabulary


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary_dim", "dtype"),
    [(32, 8, 128, 128, HALF), (9, 3, 40, 40, torch.float32), (24, 4, 256, 64, HALF), (2, 1, 40, 10, torch.float32)],
)
def test_rope_writes_the_cache_but_not_for_padding(gpu, heads, kv_heads, dim, rotary_dim, dtype):
    qkv = randn(5, (heads + 2 * kv_heads + 1) * dim, dtype=dtype)[:, :-dim]
    rope = randn(16, rotary_dim, dtype=torch.float32)
    req_ids, positions = ints([2, 2, 0, 1, -1]), ints([3, 4, 15, 0, 0])
    got = randn(4, 16, 2, kv_heads, dim, dtype=dtype)
    want = got.clone()
    for rows in (None, ints([1, 9, 2, 7, 0])):  # With multi-axis RoPE, a token's row of the table is not its position.
        q = gpu.rope_and_cache(qkv, rope, req_ids, positions, *got[1:].unbind(2), rows)
        real = qkv[:4], rope, req_ids[:4], positions[:4], *want[1:].unbind(2), None if rows is None else rows[:4]
        assert_near(q[:4], reference.rope_and_cache(*real))
        assert_near(got.flatten(0, 3), want.flatten(0, 3))


@pytest.mark.parametrize(
    ("normed_heads", "dim", "rotary_dim", "dtype"), [(10, 512, 512, HALF), (8, 40, 10, torch.float32)]
)
def test_rope_applies_the_norms_of_the_first_heads(gpu, normed_heads, dim, rotary_dim, dtype):
    qkv = NormedQkv(3 * randn(2, 10 * dim, dtype=dtype), randn(normed_heads, dim, dtype=torch.float32), 0.1)
    places = randn(16, rotary_dim, dtype=torch.float32), ints([2, 0]), ints([3, 15])
    want = randn(3, 16, 2, 2, dim, dtype=dtype)
    q = gpu.rope_and_cache(qkv, *places, *(got := want.clone()).unbind(2))
    assert_near(q, reference.rope_and_cache(qkv, *places, *want.unbind(2)))
    assert_near(got.flatten(0, 3), want.flatten(0, 3))


def test_rope_for_a_layer_that_reads_anothers_cache(gpu):
    qkv, rope = randn(2, 3 * 80, dtype=HALF), randn(16, 16, dtype=torch.float32)
    places, cache = (ints([2, 0]), ints([3, 15])), randn(3, 16, 2, 80, dtype=HALF)
    before, no_heads = cache.clone(), cache[:, :, :0]
    q, want_q = (kernels.rope_and_cache(qkv, rope, *places, no_heads, no_heads) for kernels in (gpu, reference))
    assert q.shape == (2, 3, 80)
    assert_near(q, want_q)
    assert torch.equal(cache, before)


@pytest.mark.parametrize(
    ("heads", "plain_dim", "rank", "rope_dim", "interleaved", "dtype"),
    [(3 if INTERPRETED else 20, 192, 512, 64, True, HALF), (3, 24, 40, 12, False, torch.float32)],
)
def test_latent_rope_absorbs_and_writes_the_cache_but_not_for_padding(
    gpu, heads, plain_dim, rank, rope_dim, interleaved, dtype
):
    q, kv = randn(4, heads, plain_dim + rope_dim, dtype=dtype), randn(4, rank + rope_dim + 48, dtype=dtype)[:, :-48]
    norm, rope = randn(rank, dtype=dtype), randn(16, rope_dim, dtype=torch.float32)
    req_ids, positions, to_keys = ints([2, 2, 0, -1]), ints([3, 4, 15, 0]), randn(heads, 200, rank, dtype=dtype)
    got = randn(4, 16, 2, 1, rope_dim + rank, dtype=dtype)
    want, queries = got.clone(), []
    for kernels, cache, n in (gpu, got, 4), (reference, want, 3):
        rest = req_ids[:n], positions[:n], cache[1:, :, 1], to_keys[:, :plain_dim], 1.5, True
        queries.append(kernels.latent_rope_and_cache(q[:n], kv[:n], norm, 0.1, rope, interleaved, *rest))
    for part in slice(rope_dim), slice(rope_dim, None):
        assert_near(*(each[:3, :, part].flatten(0, 1) for each in queries))
        assert_near(got[..., part].flatten(0, 3), want[..., part].flatten(0, 3))


@pytest.mark.parametrize(("tokens", "rank", "dim"), [(1, 512, 128), (19, 40, 24), (129, 40, 24)])
def test_each_heads_latent_result_becomes_its_values(gpu, tokens, rank, dim):
    attended, to_values = randn(tokens, 3, rank, dtype=HALF), randn(3, 8 + dim, rank, dtype=HALF)[:, 8:]
    got, want = randn(tokens, 3, dim, dtype=HALF), randn(tokens, 3, dim, dtype=torch.float32)
    gpu.latent_to_values(attended, to_values, got)
    reference.latent_to_values(attended.float(), to_values.float(), want)
    assert_near(got.flatten(0, 1), want.flatten(0, 1))


@pytest.mark.parametrize(("vocabulary", "dtype"), [(9001, HALF), (300, torch.float32)])
def test_sampled_tokens_equal_the_sorting_reference(gpu, vocabulary, dtype):
    rows = 24 if INTERPRETED else 480
    logits = 2 * randn(rows, vocabulary + 3, dtype=dtype)[:, :vocabulary]
    logits[:, 7] = -torch.inf

    def cycle(*values):
        return torch.tensor(values, device=DEVICE).repeat(rows // len(values))

    keys = torch.randint(-(2**31), 2**31, (rows, 2), dtype=torch.int32, device=DEVICE)
    settings = cycle(-torch.inf, 1.0), cycle(1.0, 0.0, 0.6), cycle(1.0, 0.9, 0.5, 0.5, 0.9, 1.0, 1e-30, 0.1), keys
    got = gpu.sample(logits, *settings)
    assert got.tolist() == reference.sample(logits, *settings).tolist()
    assert (got != logits.argmax(-1)).sum() > rows // 4


def test_a_row_of_nan_ends_with_a_valid_token(gpu):
    logits, ones = torch.full((1, 300), torch.nan, device=DEVICE), torch.ones(1, device=DEVICE)
    assert 0 <= gpu.sample(logits, -ones, ones, ones / 2, ints([1, 2])[None]).item() < 300


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "layout"),
    [
        (32, 8, 128, HALF, "interleaved"),
        (28, 4, 128, torch.float16, "per-layer"),
        (8, 8, 64, HALF, "interleaved"),
        (9, 3, 40, torch.float32, "per-layer"),
        (20, 1, 64, torch.float16, "interleaved"),
        (6, 1, 256, HALF, "interleaved"),
    ],
)
def test_decode_with_ragged_lengths_and_shared_prefixes(heads, kv_heads, dim, dtype, layout):
    from vattn.workers.attention.decode import SplitKvDecode

    heads, kv_heads, sms = decode_shape(heads, kv_heads)
    lengths = [1, 63, 64, 65, 700 if INTERPRETED else 5000, 201, 202, 203, 333, 210, 260, 129]
    cache, req_ids = filled_cache(lengths, kv_heads, dim, dtype, layout)
    with cache:
        keys, values = cache.keys[1], cache.values[1]
        prefixes = [(200, np.arange(4, 11)), (64, np.array([11, 3]))]
        for length, rows in prefixes:
            for plane in (keys, values):
                for row in rows[1:]:
                    plane[req_ids[row], :length] = plane[req_ids[rows[0]], :length]
        q = randn(16, heads, dim, dtype=dtype)
        spans = spans_of(req_ids, [1] * 12, lengths, keys.shape[1])
        decode = SplitKvDecode(heads, q.dtype, keys, sms)
        for shared, window, first in (([], None, 0), ([], None, 3), (prefixes, None, 2), (prefixes, 150, 0)):
            want = exact_attention(q, keys, values, replace(spans, window=window))
            out = torch.full_like(q, torch.nan)
            tables = decode.plan(np.array(req_ids), np.array(lengths), shared, 16, window, first)
            decode(q.roll(first, 0), keys, values, out, upload_nested(q.device, tables))
            assert_near(out[first : first + 12], want[:12])
            assert out[:first].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "torch-sdpa"])
def test_prefill_back_ends_read_no_further_than_their_tile(name):
    if name == "flash-attn":
        pytest.importorskip("flash_attn.cute")
    if name == "hopper" and not is_hopper(torch.device(DEVICE)):
        pytest.skip("needs a Hopper GPU")
    backend, counts, lengths = BUILT_IN[name](), [2, 130, 257, 64, 1], [2, 130, 1000, 1024, 77]
    cache, req_ids = filled_cache(lengths, 8, 128, HALF, tile=backend.tile)
    with cache:
        q, keys, values = randn(sum(counts) + 3, 32, 128, dtype=HALF), cache.keys[1], cache.values[1]
        spans = spans_of(req_ids, counts, lengths, keys.shape[1])
        assert_near(backend.attend(q, keys, values, spans)[:-3], exact_attention(q, keys, values, spans)[:-3])
