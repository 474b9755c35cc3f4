"""The CUDA kernels compile anywhere, and on Hopper they agree with plain torch. Decoding is in test_kernels.py."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import exact_attention, filled_cache, spans_of
from vattn.workers.attention.backend import Scores
from vattn.workers.attention.group import AttentionGroup
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.attention.step import Attention, AttentionLayer
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.kernels import reference
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.fp8 import FP8
from vattn.workers.kernels.hopper import (
    compiler,
    decode,
    delta_decode,
    expert_matmul,
    narrow_matmul,
    prefill,
    skinny_experts,
    skinny_matmul,
    tiled_matmul,
    wide_attention,
)
from vattn.workers.layers.norm import Normed
from vattn.workers.layers.quant.unquantized import matmul_with
from vattn.workers.shard import Shard
from vattn.workers.transfer import upload_nested

BF16, F16 = torch.bfloat16, torch.float16
TYPES = pytest.mark.parametrize(("dtype", "stored"), [(BF16, BF16), (F16, F16), (BF16, FP8), (F16, FP8)])


@pytest.fixture
def randn():
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    return lambda *shape, dtype: torch.randn(shape, device="cuda").to(dtype)


def assert_near(got, want):
    """Element by element, so that one wrong corner of a tile shows."""
    want, scale = want.flatten(1), want.flatten(1).abs().amax(1, keepdim=True)
    torch.testing.assert_close(got.flatten(1).float() / scale, want / scale, rtol=0, atol=0.012)


def stored_as(matrix, dtype):
    """Its values, their rows' scales if they are FP8, and what the two stand for."""
    if dtype != FP8:
        return matrix.to(dtype), None, matrix.to(dtype).float()
    scales = matrix.float().abs().amax(-1, keepdim=True) / 448
    values = (matrix / scales).to(FP8)
    return values, scales, values.float() * scales


def test_every_kernel_compiles_and_is_then_read_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(skinny_matmul, "ROW_LIMITS", skinny_matmul.ROW_LIMITS[-1:])
    monkeypatch.setattr(tiled_matmul, "TILE_N_CHOICES", tiled_matmul.TILE_N_CHOICES[-1:])

    def build():
        kernels = []
        for types in ((F16, F16), (BF16, FP8)):
            kernels += [
                *skinny_matmul._kernels.__wrapped__(*types).values(),
                *tiled_matmul._kernels.__wrapped__(*types).values(),
            ]
            kernels.append(decode._kernel.__wrapped__(*types, 32, 4096, 8, 128, 0.1, types[1] == FP8))
            kernels.append(prefill._kernel.__wrapped__(*types, 7, 128))
        kernels.append(prefill._kernel.__wrapped__(BF16, BF16, 6, 256, softcap=50, sinks=True))
        kernels.append(wide_attention._kernel.__wrapped__("wide_prefill", F16, 16, 2, 512))
        kernels.append(wide_attention._kernel.__wrapped__("wide_decode", BF16, 20, 1, 576, 4096))
        kernels.append(skinny_experts.kernel_for.__wrapped__(BF16, 1536))
        kernels += narrow_matmul._kernels.__wrapped__(F16).values()
        for dtype, activation in (BF16, "gelu"), (F16, None):
            kernels.append(expert_matmul.kernel_for.__wrapped__(dtype, expert_matmul.ExpertTile(32, 2), activation))
        for drafts in 0, 1:
            sizes = {"K_HEADS": 2, "V_HEADS": 4, "CONV_SLOT_STRIDE": 4096, "SLOT_STRIDE": 1 << 20, "UPDATE_SIZE": 260}
            kernels.append(delta_decode._kernel.__wrapped__(BF16, DRAFTS=drafts, DEFERRED=3, L2_EPS=1e-6, **sizes))
        return [kernel._code.result() for kernel in kernels]

    first = build()
    assert [code[:4] for code in first] == [b"\x7fELF"] * 19
    monkeypatch.setattr(compiler.nvrtc, "nvrtcCreateProgram", None)
    assert build() == first


def test_a_kernel_that_does_not_compile_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("VATTN_CACHE_DIR", str(tmp_path))
    with pytest.raises(RuntimeError, match='identifier "HEADS" is undefined'):
        compiler.compile_kernel("decode", compiler.dtype_macros(F16, F16))


@pytest.mark.gpu
@TYPES
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 9000, 4096), (2, 6, 64), (5, 74, 576), (8, 2200, 14336), (11, 20002, 2112)]
)
def test_skinny_matmuls_with_their_fused_norm_and_epilogues(randn, dtype, stored, rows, outputs, inputs):
    x = randn(rows, inputs, dtype=dtype)
    weight, scales, exact = stored_as(randn(outputs, inputs, dtype=torch.float32) / inputs**0.5, stored)
    matmul, plain = skinny_matmul.SkinnyMatmul(dtype, weight, scales), x.float() @ exact.T
    assert_near(matmul(x), plain)
    assert_near(matmul(x, gated=True), reference.silu_mul(plain))
    biased = skinny_matmul.SkinnyMatmul(dtype, weight, scales, bias := randn(outputs, dtype=dtype))
    assert_near(biased(x), plain + bias)
    assert_near(biased(x, gated=True, gelu=True), reference.gelu_mul(plain + bias))

    residual = randn(rows + 1, outputs, dtype=dtype)
    want = residual + torch.nn.functional.pad(plain, (0, 0, 0, 1))
    matmul(x, residual=residual[:rows])
    assert_near(residual, want)

    x, norm = x * torch.arange(1, rows + 1, device="cuda")[:, None], randn(inputs, dtype=dtype)
    assert_near(matmul(skinny_matmul.DeferredNorm(x, norm, 0.5)), reference.rms_norm(x.float(), norm, 0.5) @ exact.T)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("rows", [3, 32, 41, 64, 90])
def test_narrow_matmuls_gated_and_split_k_with_tiles_that_overlap_at_the_edge(randn, dtype, rows):
    for outputs, inputs in (16, 64), (272, 2048), (1200, 448), (5120, 6144), (16480, 5120), (70000, 704), (2880, 2880):
        x, weight = randn(rows, inputs, dtype=dtype), randn(outputs, inputs, dtype=dtype) / inputs**0.5
        matmul, plain = narrow_matmul.NarrowMatmul(weight), x.float() @ weight.float().T
        assert_near(matmul(x), plain)
        assert_near(matmul(x, gated=True), reference.silu_mul(plain))
        assert_near(matmul.partial_sums(x).float().sum(0), plain)
        biased = narrow_matmul.NarrowMatmul(weight, bias := randn(outputs, dtype=dtype))
        assert_near(biased(x, gated=True, gelu=True), reference.gelu_mul(plain + bias))
        assert_near(biased.partial_sums(x).float().sum(0), plain + bias)


@pytest.mark.gpu
@TYPES
@pytest.mark.parametrize("tile_n", tiled_matmul.TILE_N_CHOICES)
def test_tiled_matmuls_gated_and_split_k_with_tiles_that_overlap_at_the_edges(randn, dtype, stored, tile_n):
    shapes = [(128, 128, 16), (129, 1540, 576), (300, 7000, 1008), (2307, 900, 256), (4500, 3000, 80)]
    for rows, width, inputs in *shapes, (1100, 5004, 2064):  # the last has more steps than a tile has strips
        x, x_scales, exact_x = stored_as(randn(rows, inputs, dtype=dtype), stored)
        weight, scales, exact = stored_as(randn(2 * width, inputs, dtype=dtype) / inputs**0.5, stored)
        matmul, plain = tiled_matmul.TiledMatmul(dtype, weight, scales), exact_x @ exact.T
        unsplit = tiled_matmul.make_tiling(rows, width, 66, tile_n, 1)
        assert_near(matmul(x, unsplit, True, x_scales), reference.silu_mul(plain))
        assert_near(matmul(x, unsplit, True, x_scales, gelu=True), reference.gelu_mul(plain))
        for split_k in tiled_matmul.SPLIT_K_CHOICES if inputs > 512 else (1,):
            got = matmul(x, tiled_matmul.make_tiling(rows, width, 66, tile_n, split_k), False, x_scales)
            assert_near(got.float().sum(0), plain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "split"), [(2, False), (3, True), (90, True), (100, False), (128, True), (200, True), (600, False)]
)
def test_a_norm_gets_the_whole_residual_however_the_matmul_before_it_ran(randn, rows, split):
    weight, scales = randn(4096, 14336, dtype=BF16) / 120, randn(4096, dtype=BF16)
    x, residual = randn(rows, 14336, dtype=BF16), randn(rows, 4096, dtype=BF16)
    want = residual + x.float() @ weight.float().T
    partial_sums = matmul_with(weight).add_to_residual(residual, x, Shard())
    assert (partial_sums is not None) == split
    assert_near(Normed(residual, scales, 0.1, partial_sums).compute(), reference.rms_norm(want, scales, 0.1))
    assert_near(residual, want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "stored", "layout"),
    [
        (32, 8, 128, BF16, BF16, "interleaved"),
        (7, 1, 128, F16, F16, "per-layer"),
        (9, 3, 64, BF16, BF16, "interleaved"),
        (2, 2, 64, F16, F16, "interleaved"),
        (32, 8, 128, BF16, FP8, "interleaved"),
        (5, 1, 128, F16, FP8, "per-layer"),
    ],
)
def test_prefill_of_ragged_spans_with_windows_and_padding(randn, heads, kv_heads, dim, dtype, stored, layout):
    counts, lengths = [2, 130, 257, 64, 1, 1500, 128, 700], [2, 130, 1000, 1024, 77, 1500, 128, 8100]
    cache, req_ids = filled_cache(lengths, kv_heads, dim, stored, layout, tile=prefill.COPY_TOKENS)
    with cache:
        q, keys, values = 2 * randn(sum(counts) + 3, heads, dim, dtype=dtype), cache.keys[1], cache.values[1]
        q = stored_as(q, stored)[2].to(dtype)  # the kernel quantises this to the same values, with no ties
        spans = spans_of(req_ids, counts, lengths, keys.shape[1])
        padded = spans_of([*req_ids, 0, 0], [*counts, 0, 0], [*lengths, 0, 0], keys.shape[1])
        for window in (None, 100, 300):
            got = HopperPrefill().attend(q, keys, values, replace(padded, window=window))
            assert_near(
                got[:-3], exact_attention(stored_as(q, stored)[2], keys, values, replace(spans, window=window))[:-3]
            )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "stored", "softcap", "has_sinks"),
    [(64, 8, 64, BF16, None, True), (8, 4, 256, BF16, 1.5, False), (24, 8, 128, FP8, 3.0, True)],
)
def test_capped_scores_and_sinks_in_prefill_and_decoding(randn, heads, kv_heads, dim, stored, softcap, has_sinks):
    from vattn.workers.attention.decode import SplitKvDecode

    counts, lengths = [2, 130, 700, 1, 1, 1], [2, 130, 3000, 1, 20, 5000]  # the last decode has several segments
    scores = Scores(softcap, 4 + 2 * randn(heads, dtype=torch.float32) if has_sinks else None)
    cache, req_ids = filled_cache(lengths, kv_heads, dim, stored, tile=prefill.COPY_TOKENS)
    with cache:
        exact, keys, values = (
            stored_as(2 * randn(835, heads, dim, dtype=BF16), stored)[2],
            cache.keys[1],
            cache.values[1],
        )
        q, split_kv = exact.to(BF16), SplitKvDecode(heads, BF16, keys, 132, adjusts_scores=True)
        assert split_kv._hopper
        for window in None, 128:
            prefills, spans = (
                replace(spans_of(req_ids[:n], counts[:n], lengths[:n], keys.shape[1]), window=window, scores=scores)
                for n in (3, 6)
            )
            got = HopperPrefill().attend(q, keys, values, prefills)
            tables = split_kv.plan(np.array(req_ids[3:]), np.array(lengths[3:]), [], 4, window, first_row=832)
            split_kv(q, keys, values, got, upload_nested(q.device, tables), True, scores)
            assert_near(got, exact_attention(exact, keys, values, spans))


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [BF16, FP8])
@pytest.mark.parametrize(
    ("counts", "lengths", "reserve_sms"),
    [
        ([40, 3, 1, 1, 1, 1, 1], [40, 300, 8000, 7001, 5, 6000, 4097], 1),
        ([2000, 1, 1], [8000, 1, 90], 0),
        ([2000, 1, 1], [8000, 1, 90], 1),  # decoding ends long before prefill
        ([900], [4000], 0),
    ],
)
def test_prefill_and_decoding_at_once_see_what_came_before_and_end_before_what_follows(
    randn, stored, counts, lengths, reserve_sms
):
    from tests.workers.kernels.slow_copy import slow_copy
    from vattn.workers.attention.decode import SplitKvDecode
    from vattn.workers.kernels import gpu

    cache, req_ids = filled_cache(lengths, 8, 128, stored, tile=prefill.COPY_TOKENS)
    with cache:
        keys, values, cut = cache.keys[1], cache.values[1], sum(count > 1 for count in counts)
        starts, shape = np.subtract(lengths, counts), BatchShape(sum(counts), 8, cut)
        batch = Batch(np.array(req_ids), starts, np.array(counts), np.zeros(sum(counts), int), len(counts) - cut)
        group = AttentionGroup(None, keys.shape[1], HopperPrefill(), SplitKvDecode(32, BF16, keys, 132))
        rope = (torch.arange(128, device="cuda") < 64).float().repeat(8192, 1)  # it rotates nothing
        late = SimpleNamespace(rope_and_cache=lambda *given: slow_copy(gpu.rope_and_cache(*given)))
        attention = Attention([AttentionLayer(keys, values, rope, 0)], [group], late)
        inputs = attention.plan(batch, shape, every_token=True)
        inputs.groups[0].decode.reserve_sms[:] = reserve_sms
        step = attention.for_step(batch, shape, upload_nested(keys.device, inputs))
        qkv, ones = randn(sum(counts), 48 * 128, dtype=BF16), torch.ones(32 * 128, dtype=BF16, device="cuda")

        gpu.rms_norm(step(0, qkv), ones, 1)  # compiles
        graph = torch.cuda.CUDAGraph()  # in which the host leaves no gaps between the kernels
        with torch.cuda.graph(graph):
            got = gpu.rms_norm(step(0, qkv), ones, 1)
        for _ in range(3):
            heads = stored_as(randn(len(qkv), 48, 128, dtype=BF16), stored)[2]  # FP8 holds these exactly
            qkv.copy_(heads.flatten(1))
            graph.replay()
            want = exact_attention(heads[:, :32], keys, values, spans_of(req_ids, counts, lengths, keys.shape[1]))
            assert_near(got, reference.rms_norm(want.flatten(1), ones, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("slope", [0.001, 0.05, 3, -3])
def test_prefill_follows_scores_that_keep_rising_or_falling(randn, dtype, slope):
    """From too slowly to be noticed for many tiles, to overflowing float32 within one."""
    cache, req_ids = filled_cache([3000], 2, 128, dtype, tile=prefill.COPY_TOKENS)
    with cache:
        q, keys, values = randn(500, 4, 128, dtype=dtype), cache.keys[1], cache.values[1]
        q[:, :, 0], keys[req_ids[0], :3000, :, 0] = 11, slope * torch.arange(3000, device="cuda")[:, None]
        spans = spans_of(req_ids, [500], [3000], keys.shape[1])
        assert_near(HopperPrefill().attend(q, keys, values, spans), exact_attention(q, keys, values, spans))


@pytest.mark.parametrize(
    ("rows", "inputs", "want"),
    [(128, 14336, (64, 4)), (256, 14336, (128, 4)), (127, 14336, None), (512, 14336, None), (256, 4096, None)],
)
def test_only_long_matmuls_of_a_few_tiles_use_split_k(rows, inputs, want):
    best = tiled_matmul._best_tiling(rows, 2048, 66, inputs // 64, False)
    assert (best and (best.tile_n, best.split_k)) == want


@pytest.mark.parametrize(
    ("rows", "own"), [(100, False), (200, True), (288, False), (320, True), (448, True), (1024, True)]
)
def test_a_gated_matmul_takes_tiles_whose_rows_are_mostly_used(rows, own):
    assert (tiled_matmul._best_tiling(rows, 14336, 66, 64, True) is not None) == own


@pytest.mark.parametrize(
    ("outputs", "inputs", "rows"),
    [(34816, 5120, range(3, 97)), (6144, 4096, range(3, 33)), (272, 2048, range(17, 33)), (4100, 4096, ())],
)
def test_the_narrow_matmul_takes_the_rows_at_which_it_is_the_fastest(outputs, inputs, rows, monkeypatch):
    monkeypatch.setattr(narrow_matmul, "_kernels", lambda _: {})
    monkeypatch.setattr(narrow_matmul, "num_sms", lambda _: 132)
    matmul = narrow_matmul.NarrowMatmul(torch.empty(outputs, inputs, dtype=BF16, device="meta"))
    assert [n for n in range(1, 200) if matmul.suits(n)] == list(rows)
