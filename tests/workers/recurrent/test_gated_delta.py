"""Gated DeltaNet on a CPU. tests/workers/kernels/test_delta_kernels.py has the same for the Triton kernels."""

from contextlib import closing

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from tests.workers.recurrent.support import Requests, Sizes, random_projections
from vattn.workers.attention.group import AttentionGroup
from vattn.workers.attention.sdpa import TorchSdpa
from vattn.workers.attention.step import Attention
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.kernels import reference as kernels
from vattn.workers.recurrent import reference
from vattn.workers.recurrent.inputs import plan_recurrent
from vattn.workers.recurrent.layer import RecurrentLayer
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.transfer import structure_of, upload_nested

SIZES = Sizes(k_heads=2, v_heads=6, k_dim=16, v_dim=24)


@torch.no_grad()
def test_the_definition_is_transformers():
    torch.manual_seed(0)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    config = Qwen3_5TextConfig(hidden_size=32, linear_key_head_dim=16, linear_value_head_dim=24, **heads)
    theirs, x = Qwen3_5GatedDeltaNet(config, 0), torch.randn(70, 32)
    theirs.A_log.copy_(torch.linspace(-5, 2, 6))
    theirs.norm.weight.normal_()
    weights = GatedDeltaWeights(
        theirs.conv1d.weight[:, 0], theirs.A_log, theirs.dt_bias.normal_(), theirs.norm.weight, config.rms_norm_eps
    )
    projected = [getattr(theirs, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a")]
    ours = reference.gated_delta(*projected, weights, torch.zeros(3, SIZES.channels), torch.zeros(6, 16, 24))
    torch.testing.assert_close(theirs.out_proj(ours), theirs(x[None])[0], atol=1e-5, rtol=1e-4)


def run_step(requests, batch, x, every_token):
    groups = [AttentionGroup(None, 4096, TorchSdpa(), None)]
    attention = Attention([RecurrentLayer(*requests.tensors)], groups, kernels)
    inputs = upload_nested(torch.device("cpu"), attention.plan(batch, None, every_token))
    return attention.for_step(batch, None, inputs).gated_delta(0, *x, requests.weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_prompt_may_be_cut_at_any_token(dtype):
    random = np.random.default_rng(0)
    with closing(Requests(6, SIZES, dtype, "cpu")) as requests:
        for _ in range(8):
            counts = sorted(random.choice([1, 1, 2, 3, 4, 63, 64, 65, 140], 4), reverse=True)
            batch = requests.next_batch(dict(zip(random.permutation(6), counts, strict=False)))
            x = random_projections(sum(counts), SIZES, dtype, "cpu")
            requests.check(batch, x, run_step(requests, batch, x, every_token=True))


def test_the_last_layer_returns_each_requests_last_token():
    with closing(Requests(3, SIZES, torch.float32, "cpu")) as requests:
        batch, x = requests.next_batch({0: 5, 1: 3, 2: 1}), random_projections(9, SIZES, torch.float32, "cpu")
        every, last = (run_step(requests, batch, x, every_token) for every_token in (True, False))
        assert torch.equal(last, every[[4, 7, 8]])


def test_all_steps_that_fit_a_graph_have_tables_of_its_size():
    def plan(counts):
        counts = np.array(counts)
        batch = Batch(np.arange(len(counts)), 0 * counts, counts, np.zeros(counts.sum(), int), 0)
        return plan_recurrent(batch, len(counts), BatchShape(1536, 512, 32), 64)

    most_blocks = plan([65] * 23 + [2] * 9)
    assert np.count_nonzero(most_blocks.blocks[:, 1]) == 55
    assert structure_of(most_blocks) == structure_of(plan([2])) == structure_of(plan([1536]))
