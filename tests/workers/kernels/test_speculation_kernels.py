"""The small kernels of a speculative step, against their definitions, on random steps that have padding."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.workers.kernels.support import DEVICE, HALF, INTERPRETED, assert_near, filled_cache, ints, randn
from vattn.workers.batch import LAST_SAMPLED, Batch
from vattn.workers.kernels.gpu import rope_and_cache
from vattn.workers.layers.norm import Normed
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.buffers import Buffers
from vattn.workers.speculation.kernels import gpu, reference
from vattn.workers.speculation.kernels.operands import AcceptInputs
from vattn.workers.transfer import padded, upload, upload_nested

pytestmark = [] if INTERPRETED else pytest.mark.gpu

SLOTS, ROWS, VOCAB = 150, 2048, 2  # With two tokens, half of the drafts are right.
BY_REQ_ID = "num_computed_tokens", "proposals"
STEPS = pytest.mark.parametrize(
    ("seed", "requests", "max_drafts"),
    [(0, 1, 1), (1, 14, 3), (2, 9, 4), (3, 5, 31), pytest.param(4, 140, 7, marks=pytest.mark.gpu)],
)


def random_step(seed, requests, max_drafts):
    """Two equal `Buffers`, and a batch. Its first request is a long prefill, and the second a chunk that ends none."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    speculation = SimpleNamespace(max_drafts=max_drafts, tapped_layers=())
    config = SimpleNamespace(speculative_config=speculation, dtype="float32")
    buffers = Buffers(config, SLOTS, ROWS, torch.empty(0, 1, device=DEVICE))
    for each in buffers.proposals[:-1], buffers.token_ids, buffers.sampled:
        each.random_(VOCAB)
    for each in buffers.num_computed_tokens[:-1], buffers.positions, buffers.outcomes:
        each.random_(1, 9999)
    buffers.max_logits[:] = torch.tensor(rng.choice([*range(-6, 6), np.nan, np.inf, -np.inf], ROWS))
    prefills = [300, 7] if requests > 2 else []
    decodes = requests - len(prefills)
    drafts = np.append([0] * len(prefills), [*np.sort(rng.integers(max_drafts + 1, size=decodes - 1)), max_drafts])
    counts, following = np.array(prefills + [1] * decodes), np.full(requests, LAST_SAMPLED)
    following[1:2] = 1
    token_ids = np.append(rng.integers(VOCAB, size=sum(prefills)), np.full(decodes, LAST_SAMPLED))
    own = Batch(rng.permutation(SLOTS)[:requests], rng.integers(99, size=requests), counts, token_ids, decodes)
    return buffers, copy.deepcopy(buffers), DraftedBatch(own, drafts.astype(int), following)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0, equal_nan=True)


def assert_same_buffers(got, want):
    """Only the definitions write the padding's spare row."""
    for name in BY_REQ_ID:
        getattr(want, name)[-1] = 0
    assert_equal(vars(got), vars(want))


@STEPS
def test_tokens_and_positions_come_from_the_device_where_the_host_lacks_them(seed, requests, max_drafts):
    got, want, batch = random_step(seed, requests, max_drafts)
    tokens, req_ids = len(batch.token_ids) + 3, np.repeat(batch.rows.req_ids, batch.rows.counts)
    arrays = padded(batch.token_ids, tokens), padded(batch.offsets, tokens, -1), padded(req_ids, tokens, -1)
    inputs = upload(torch.device(DEVICE), *arrays, np.arange(tokens))
    gpu.resolve_tokens(got, *inputs)
    reference.resolve_tokens(want, *inputs)
    assert_same_buffers(got, want)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(("seed", "requests", "max_drafts"), [(0, 1, 1), (1, 131, 3)])
def test_each_pass_of_the_drafter_is_a_position_further_up_to_the_last_draft(seed, requests, max_drafts, lag):
    buffers, _, batch = random_step(seed, requests, max_drafts)
    arrays = padded(batch.requests.req_ids, requests + 2, -1), padded(batch.drafts, requests + 2)
    given = buffers, *upload(torch.device(DEVICE), *arrays), lag, 1 + max_drafts
    assert_equal(gpu.start_drafts(*given), reference.start_drafts(*given))


@pytest.mark.parametrize("variant", ["plain", "synthetic with runs"])
@STEPS
def test_drafts_are_accepted_up_to_the_first_wrong_one(seed, requests, max_drafts, variant):
    got, want, batch = random_step(seed, requests, max_drafts)
    tokens, size, rng = len(batch.token_ids) + seed, requests + seed, np.random.default_rng(seed)
    for buffers in got, want:  # all of the last request's drafts are right
        first = batch.first_rows[-1]
        buffers.token_ids[first + 1 :][:max_drafts] = buffers.sampled[first:][:max_drafts]
    arrays = AcceptInputs(
        padded(batch.next_token_ids, tokens),
        np.zeros(tokens, int),
        padded(batch.requests.req_ids, size, -1),
        padded(batch.first_rows, size),
        padded(batch.drafts, size),
        *((None, None) if variant == "plain" else (rng.integers(max_drafts + 2, size=n) for n in (size, (size, 4)))),
    )
    inputs = [upload_nested(torch.device(DEVICE), arrays) for _ in range(2)]
    assert_equal(gpu.accept(got, inputs[0]), reference.accept(want, inputs[1]))
    assert_equal(*inputs)
    assert_same_buffers(got, want)


def test_samples_are_stored_at_their_rows():
    got, want, _ = random_step(0, 1, 1)
    given = torch.randperm(ROWS, device=DEVICE)[:130].int(), ints(range(130)).long(), randn(130, dtype=torch.float32)
    gpu.store_samples(got, *given)
    reference.store_samples(want, *given)
    assert_same_buffers(got, want)


@pytest.mark.parametrize(("columns", "window"), [(5, None), (5, 20), (8, None)])
def test_segments_follow_the_true_positions(columns, window):
    torch.manual_seed(0)
    segments, planned = (torch.randint(40, shape, device=DEVICE).int() for shape in [(140, columns), (40,)])
    segments[-5:] = 0
    given = segments, planned, planned + torch.randint_like(planned, 4), window
    assert_equal(gpu.lengthened(*given), reference.lengthened(*given))


@pytest.mark.parametrize(("samples", "ahead"), [(1, 0), (70, 2)])
def test_noise_keys_are_those_of_the_true_positions(samples, ahead):
    torch.manual_seed(0)
    keys = torch.randint(-(2**31), 2**31, (samples, 6, 2), device=DEVICE).int()
    positions, rows = (
        torch.randint(9, 999, (99,), device=DEVICE).int(),
        torch.randperm(99, device=DEVICE)[:samples].int(),
    )
    behind = torch.randint_like(rows, 4)
    for given in (positions[rows] - behind, positions, rows), (positions[:samples] - behind, positions[:samples], None):
        assert_equal(gpu.keys_at(keys, *given, ahead), reference.keys_at(keys, *given, ahead))


@pytest.mark.parametrize(("width", "dtype"), [(2100, HALF), (3, torch.int64), (1, torch.int64)])
def test_rows_are_copied_between_columns_of_wider_tensors_and_padding_is_left_out(width, dtype):
    torch.manual_seed(0)
    source, before = ((99 * randn(6, width + 2, dtype=torch.float32)).to(dtype) for _ in range(2))
    source[-1], rows = 0, ints([4, 0, 2, -1, -1, -1])
    for source_rows, target_rows in (None, None), (rows, None), (None, rows), (ints([1, 1, 3, 0, 0, 0]), rows):
        got, want = before.clone(), before.clone()
        gpu.copy_rows(source[:, :width], got[:, 1:-1], source_rows, target_rows)
        reference.copy_rows(source[:, :width], want[:, 1:-1], source_rows, target_rows)
        if target_rows is not None:
            want[-1] = before[-1]
        assert_equal(got, want)


@pytest.mark.parametrize(("width", "dtype"), [(4096, HALF), (40, torch.float32)])
def test_two_norms_are_joined(width, dtype):
    torch.manual_seed(0)
    left = Normed(randn(3, width, dtype=dtype), randn(width, dtype=dtype), 1e-6)
    right = Normed(randn(3, width, dtype=dtype) / 4, randn(width, dtype=torch.float32), 0.1)
    assert_near(gpu.join_norms(left, right), reference.join_norms(left, right))


def test_keys_and_values_are_cached_alike_without_queries():
    torch.manual_seed(0)
    cache, req_ids = filled_cache([3, 3], 2, 64, HALF)
    with cache:
        qkv, rope = randn(1, 8 * 64, dtype=HALF), randn(3, 64, dtype=torch.float32)
        for req_id, given in zip(req_ids, (qkv, qkv[:, 4 * 64 :].clone()), strict=True):
            rope_and_cache(given, rope, ints([req_id]), ints([2]), cache.keys[1], cache.values[1])
        for plane in cache.keys[1], cache.values[1]:
            assert_equal(*(plane[req_id, 2] for req_id in req_ids))
