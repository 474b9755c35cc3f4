"""Both forms of latent attention against its definition, in which every head has K and V of its own."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from vattn.workers.attention import expansion
from vattn.workers.attention.choice import choose_backend
from vattn.workers.attention.expansion import Expansion, expanded_dim
from vattn.workers.attention.group import AttentionGroup
from vattn.workers.attention.latent import LatentQkv, LatentWeights
from vattn.workers.attention.sdpa import TorchSdpa, attend_one
from vattn.workers.attention.step import Attention, AttentionLayer
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.kernels import reference
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.spec.model_shape import LatentShape
from vattn.workers.speculation.attention import TorchDecode
from vattn.workers.transfer import upload_nested

SMALL, GLM, DEEPSEEK = LatentShape(None, 64, 12, 10), LatentShape(None, 512, 192, 256), LatentShape(None, 512, 128, 128)
UNPADDED = LatentShape(None, 64, 8, 16)


class ReadsOnlyTensors(TorchSdpa):
    """It finds the spans as the GPU's kernels do."""

    tile, replays = 4, True

    def attend(self, q, keys, values, spans):
        assert q.is_contiguous()
        out, keys, values = q.new_empty(*q.shape[:2], values.shape[3]), keys.flatten(0, 1), values.flatten(0, 1)
        tables = pairwise(spans.cu_seqlens_q.tolist()), spans.cu_seqlens_k.tolist(), spans.seqused_k.tolist()
        for (first, end), start, length in zip(*tables, strict=False):
            assert start + -(-length // self.tile) * self.tile <= len(keys)
            attend_one(q[first:end], keys[start : start + length], values[start : start + length], out[first:end])
        return out


def by_definition(qkv, keys, rope, batch):
    """The cache holds the step's tokens already."""
    q, (to_keys, to_values, *_, q_scale), rope_dim = qkv.q.float(), qkv.weights, rope.shape[1]
    outs, scale = [], q_scale / keys.shape[3] ** 0.5
    for queries, req_id, length in zip(q.split(batch.counts.tolist()), batch.req_ids, batch.lengths, strict=True):
        rope_keys, latents = keys[req_id, :length, 0].float().tensor_split([rope_dim], 1)
        cos, sin = rope[length - len(queries) : length, None].chunk(2, -1)
        x1, x2 = queries[..., -rope_dim::2], queries[..., 1 - rope_dim :: 2]
        scores = torch.einsum("qhd,hkd->hqk", queries[..., :-rope_dim], latents @ to_keys.float().mT)
        scores += torch.einsum("qhd,kd->hqk", torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1), rope_keys)
        future = torch.ones_like(scores[0], dtype=torch.bool).triu(length - len(queries) + 1)
        weights = (scores * scale).masked_fill(future, -torch.inf).softmax(-1)
        outs.append((weights @ (latents @ to_values.float().mT)).transpose(0, 1))
    return torch.cat(outs).flatten(1)


def batch_of(counts, lengths):
    counts, req_ids = np.array(counts), np.arange(len(counts))[::-1].copy()
    return Batch(req_ids, np.array(lengths) - counts, counts, np.zeros(counts.sum(), int), int((counts == 1).sum()))


def check_step(latent, rope_dim, heads, batch, backends, decode, device="cpu", dtype=torch.float32, every_token=True):
    """`backends` are the absorbed form's and the expanded form's. Returns the expansion's passes."""

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    rank, tokens, longest = latent.kv_rank, len(batch.token_ids), int(batch.lengths.max())
    keys = randn(len(batch.counts), longest + 32, 2, 1, rope_dim + rank)[:, :, 1]  # interleaved with another layer's
    for req_id, start in zip(batch.req_ids, batch.starts, strict=True):
        keys[req_id, start:] = torch.nan
    angles = torch.randn(longest, rope_dim // 2, device=device)
    rope = torch.cat([angles.cos(), angles.sin()], 1)
    matrices = (randn(heads, latent.plain_dim + latent.value_dim, rank) / rank**0.5).tensor_split([latent.plain_dim], 1)
    weights = LatentWeights(*matrices, 1 + randn(rank) / 4, 1e-6, True, 1.7)
    qkv = LatentQkv(
        randn(tokens, heads, latent.plain_dim + rope_dim), randn(tokens, rank + rope_dim + 8)[:, :-8], weights
    )

    expanded = Expansion(backends[1], latent, rope_dim, heads, longest)
    group = AttentionGroup(None, keys.shape[1], backends[0], decode(keys), expansion=expanded)
    attention = Attention([AttentionLayer(keys, keys[..., rope_dim:], rope, 0)], [group], kernels_for(keys.device))
    step = attention.for_step(batch, None, upload_nested(keys.device, attention.plan(batch, None, every_token)))
    got, want = step(0, qkv._replace(q=qkv.q.clone())).float(), by_definition(qkv, keys, rope, batch)
    want = want if every_token else want[np.cumsum(batch.counts) - 1]
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < (1e-5 if dtype == torch.float32 else 0.02)
    last = keys[batch.req_ids[-1], batch.lengths[-1] - 1, 0, rope_dim:]
    torch.testing.assert_close(last, reference.rms_norm(qkv.kv[-1, :rank], weights.norm, 1e-6))
    return step._expansion_passes


def test_random_steps_equal_the_definition_in_either_form_and_in_any_passes(monkeypatch):
    draw, seen = random.Random(0), set()
    for _ in range(60):
        monkeypatch.setattr(expansion, "SCRATCH_ROWS", draw.choice([1, 150, 1000]))
        counts = [draw.randint(2, 30) for _ in range(draw.randint(1, 4))] + [1] * draw.randint(0, 2)
        batch = batch_of(counts, [count + draw.choice([0, 0, 7, 60]) for count in counts])
        backend, decode = draw.choice([TorchSdpa, ReadsOnlyTensors])(), draw.choice([None, TorchDecode()])
        every_token = draw.random() < 0.7
        latent = draw.choice([SMALL, UNPADDED])
        passes = check_step(latent, 8, 5, batch, (backend, backend), lambda _, d=decode: d, every_token=every_token)
        seen |= {(len(each.requests) > 1, each.heads == slice(0, 5)) for each in passes} or {"absorbed"}
    assert seen == {"absorbed", (False, False), (False, True), (True, True)}


@pytest.mark.parametrize(
    ("counts", "lengths", "expands", "leaves_the_graph"),
    [
        ([256] * 32, [256] * 32, True, False),  # the warm-up's largest step, which must count the scratch
        ([1536], [20_000], True, True),
        ([512], [512], True, False),
        ([512], [120_000], False, False),  # each pass would have only 8 tiles of queries
        ([8192], [64_000], True, True),
        ([128] * 64, [16_512] * 64, False, False),
        ([1, 1], [9000, 9000], False, False),
    ],
)
def test_few_queries_after_a_long_context_stay_absorbed(counts, lengths, expands, leaves_the_graph):
    expanded, batch = Expansion(TorchSdpa(), GLM, 64, 20, 131072), batch_of(counts, lengths)
    attention = Attention([], [AttentionGroup(None, 65536, TorchSdpa(), TorchDecode(), expansion=expanded)], reference)
    assert (expanded.saving(batch.counts, batch.lengths) > 0) == expands
    assert attention.prefers_no_graph(batch) == leaves_the_graph
    assert not replace(attention, groups=[replace(attention.groups[0], expansion=None)]).prefers_no_graph(batch)


def test_a_step_in_a_graph_is_never_expanded():
    batch, shape, backend = batch_of([30], [30]), BatchShape(64, 4, 32), ReadsOnlyTensors()
    group = AttentionGroup(None, 64, backend, TorchDecode(), expansion=Expansion(backend, SMALL, 8, 5, 64))
    attention = Attention([None], [group], reference)
    for graph in None, shape:
        step = attention.for_step(batch, graph, upload_nested(torch.device("cpu"), attention.plan(batch, graph, True)))
        assert bool(step._expansion_passes) == (graph is None)


@pytest.mark.gpu
@pytest.mark.parametrize(("latent", "heads"), [(GLM, 20), (DEEPSEEK, 16)])
@pytest.mark.parametrize(
    ("counts", "lengths", "passes"),
    [([1400, 3, 257, 1, 1], [1400, 40, 1001, 5000, 1], 1), ([900, 1], [33_001, 77], 2), ([9, 1], [3000, 5], 0)],
)
def test_real_sizes_on_a_gpu(latent, heads, counts, lengths, passes):
    from vattn.workers.attention.decode import SplitKvDecode

    device, dtype = torch.device("cuda"), torch.bfloat16
    absorbed = choose_backend("auto", device, dtype, 512, False, rope_dim=64)
    fastest = choose_backend("auto", device, dtype, expanded_dim(latent, 64), False)

    def decode(keys):
        return SplitKvDecode(heads, dtype, keys, 132, rope_dim=64)

    backends = absorbed, fastest if fastest.replays else absorbed
    assert len(check_step(latent, 64, heads, batch_of(counts, lengths), backends, decode, device, dtype)) == passes
