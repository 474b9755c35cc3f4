"""The kernels for drafts, against their definitions."""

import functools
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
from tests.workers.recurrent.support import Sizes, gpu_states, random_projections, random_weights, with_updates
from vattn.workers.kernels.fp8 import FP8
from vattn.workers.recurrent.gpu_layer import GpuRecurrentLayer
from vattn.workers.recurrent.layer import RecurrentLayer
from vattn.workers.speculation.attention_gpu import DraftsDecode
from vattn.workers.speculation.kernels.gpu import lengthened
from vattn.workers.speculation.recurrent import DraftedStates
from vattn.workers.speculation.recurrent_gpu import GpuDraftedStates
from vattn.workers.transfer import upload_nested

pytestmark = [] if INTERPRETED else pytest.mark.gpu


@pytest.mark.parametrize(
    ("sizes", "dtype", "drafts"),
    [
        (Sizes(1, 2, 24, 20), torch.float32, 4),
        pytest.param(Sizes(16, 48, 128, 128), torch.bfloat16, 4, marks=pytest.mark.gpu),
        pytest.param(Sizes(16, 48, 128, 128), torch.bfloat16, 3, marks=pytest.mark.gpu),  # as deferred updates
    ],
)
def test_committing_takes_only_the_accepted_tokens(sizes, dtype, drafts):
    torch.manual_seed(0)
    on_gpu = {n: gpu_states(4, sizes, dtype, randn) for n in (0, 2)}  # two layers
    for _, _, updates in on_gpu.values():
        updates /= 8
    before = {n: (conv_states.clone(), with_updates(*states)) for n, (conv_states, *states) in on_gpu.items()}
    inputs = {n: (random_projections(14, sizes, dtype, DEVICE), random_weights(sizes, dtype, DEVICE)) for n in on_gpu}
    runs = torch.tensor(
        [[0, 0, 1, 0], [1, 1 + drafts, 2, 0], [6, 2, 0, 5], [8, 4, 3, 7], [0, 0, 0, 0]], device=DEVICE
    ).int()
    accepted, results = runs.clone(), []
    accepted[:, 1] = torch.tensor([0, 4, 1, 2, 0])
    for kind, layer, tensors in [
        (DraftedStates, RecurrentLayer, {n: [each.clone() for each in before[n]] for n in before}),
        (functools.partial(GpuDraftedStates, max_drafts=drafts), GpuRecurrentLayer, on_gpu),
    ]:
        drafted, outs = kind({n: layer(*each) for n, each in tensors.items()}, 11), {}
        for n, (x, weights) in inputs.items():
            outs[n] = x.z.new_zeros(x.z.shape)
            drafted.verify(n, x, weights, runs, outs[n])
            assert torch.equal(tensors[n][0], before[n][0])
            assert drafts <= 3 or torch.equal(with_updates(*tensors[n][1:]), before[n][1])
        drafted.commit(accepted)
        results.append({n: (outs[n], each[0], with_updates(*each[1:])) for n, each in tensors.items()})
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(results[1], results[0], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "cache_dtype", "max_drafts"),
    [
        (32, 8, 128, HALF, HALF, 3),
        (9, 3, 40, torch.float32, torch.float32, 7),
        pytest.param(24, 4, 256, HALF, HALF, 3, marks=pytest.mark.gpu),
        pytest.param(32, 8, 128, HALF, FP8, 7, marks=pytest.mark.gpu),
        pytest.param(32, 8, 128, HALF, FP8, 3, marks=pytest.mark.gpu),
        pytest.param(24, 8, 64, HALF, HALF, 4, marks=pytest.mark.gpu),  # a token's heads lie in two tiles of columns
    ],
)
def test_drafts_attend_causally_at_lengths_that_the_plan_did_not_know(
    heads, kv_heads, dim, dtype, cache_dtype, max_drafts
):
    """With three drafts at most, the five queries of one request are two runs."""
    heads, kv_heads, sms = decode_shape(heads, kv_heads)
    lengths, counts = np.array([4, 66, 400, 135, 202, 131]), np.array([4, 4, 4, 1, 5, 2])
    unknown = np.repeat([0, 3, 2, 1, 3, 0], counts)  # the drafts that the step before has accepted
    true_lengths = np.concatenate([np.arange(end - count, end) + 1 for end, count in zip(lengths, counts, strict=True)])
    cache, req_ids = filled_cache(lengths.tolist(), kv_heads, dim, cache_dtype)
    with cache:
        keys, values, q = cache.keys[1], cache.values[1], randn(24, heads, dim, dtype=dtype)
        for plane in keys, values:
            for req_id in req_ids[3:]:
                plane[req_id, :128] = plane[req_ids[2], :128]
        spans = spans_of(req_ids, counts.tolist(), lengths.tolist(), keys.shape[1])
        decode = DraftsDecode(heads, dtype, keys, sms, max_drafts)
        for prefixes, window, first in ([], None, 0), ([(128, np.arange(8, 20))], None, 3), ([], 62, 2):
            plan = decode.plan(np.repeat(req_ids, counts), true_lengths - unknown, prefixes, 24, window, first)
            assert (plan.shared_prefixes is not None) == bool(prefixes)
            if not window:  # the long request's tokens are read once
                own = plan.segments[plan.segments[:, 1] == req_ids[2]]
                assert (own[:, 3] - own[:, 2]).sum() < 400
            planned, true = (ints([0] * first + (each - 1).tolist()) for each in (true_lengths - unknown, true_lengths))
            inputs, out = upload_nested(q.device, plan), torch.full_like(q, torch.nan)
            inputs = inputs._replace(segments=lengthened(inputs.segments, planned, true, window))
            decode(q.roll(first, 0), keys, values, out, inputs, mixed=True)
            assert_near(out[first : first + 20], exact_attention(q, keys, values, replace(spans, window=window))[:20])
            assert out[:first].isnan().all()
            assert out[first + 20 :].isnan().all()
