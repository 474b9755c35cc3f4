"""The experts' kernels against plain torch. Without a GPU, test_interpreter.py runs these tests."""

import pytest
import torch

from tests.workers.kernels.support import DEVICE, HALF, INTERPRETED, assert_near, randn, random_weight
from vattn.workers.kernels import fp8_reference, reference
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.expert_mlp import ExpertMlp
from vattn.workers.kernels.fp8 import FP8, FP8_MAX, MAX_UNQUANTIZED_ROWS, Fp8Weight
from vattn.workers.kernels.triton_ops.moe.experts import choose_tiles
from vattn.workers.kernels.triton_ops.moe.tiles import TILES_16_BIT, TILES_FP8, TILES_HOPPER, Matvec, Skinny
from vattn.workers.spec.model_shape import MoeShape

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
F32 = torch.float32


@pytest.fixture
def gpu():
    from vattn.workers.kernels import gpu

    torch.manual_seed(0)
    return gpu


def random_experts(experts, width, inner, dtype=HALF, group_size=None):
    """gate_up and down. They are in FP8 if there is a `group_size`."""
    shapes = (experts, 2 * inner, width), (experts, width, inner)
    if group_size is None:
        return [randn(*shape, dtype=dtype) / shape[-1] ** 0.5 for shape in shapes]
    return [random_weight(*shape, group_size=group_size) for shape in shapes]


def exact_in_fp8(x):
    """Rows that quantising leaves as they are.

    Many bfloat16 numbers lie just halfway between two of FP8, and the kernel and the reference may round those
    differently. That alone can move a row of the result by 6%.
    """
    scaled = (128 * x.float()).clamp(-FP8_MAX, FP8_MAX)
    scaled[:, 0] = FP8_MAX
    return scaled.to(FP8).to(x.dtype) / 128


def assert_experts(got, x, topk_ids, topk_weights, weights, residual):
    if not isinstance(weights[0], Fp8Weight):
        exact = reference.fused_moe(x.float(), topk_ids, topk_weights, *(each.float() for each in weights), residual)
        return assert_near(got, exact)
    want = fp8_reference.fused_moe(x, topk_ids, topk_weights, *weights, residual).float()
    # Where the inner rows are quantised, a difference in the last bit rounds some numbers the other way.
    limit = 0.06 if topk_ids.numel() > MAX_UNQUANTIZED_ROWS * len(weights[0].values) else 0.01
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < limit


def check_with_uneven_loads_and_a_padding_row(gpu, x, experts, top_k, weights, add_to_residual, tiles=None):
    """The last of the experts is shared."""
    x = exact_in_fp8(x) if isinstance(weights[0], Fp8Weight) else x
    logits = randn(len(x) + 1, experts, dtype=F32)
    logits[:, 1], logits[:, 2] = logits[:, 1] + 3, -20  # nearly every token's, and no token's
    topk_ids, topk_weights = reference.select_experts(logits, top_k, True, shared=True)
    padded, topk_weights[-1] = torch.cat([x, x[:1] * torch.nan]), torch.nan
    residual = randn(*padded.shape, dtype=x.dtype) / 8 if add_to_residual else None
    before = residual[:-1].to(F32, copy=True) if add_to_residual else None
    if len(x) == 1:  # the padding row must not change the kernels
        tiles = tiles or choose_tiles(1, top_k + 1, weights[1])
    if isinstance(tiles, Skinny):  # It takes no second row.
        residual = residual[:1] if add_to_residual else None
        padded, topk_ids, topk_weights = x, topk_ids[:1], topk_weights[:1]
    got = gpu.fused_moe(padded, topk_ids.int(), topk_weights, *weights, residual, tiles=tiles)
    assert (got is residual) == add_to_residual
    assert_experts(got[: len(x)], x, topk_ids[: len(x)], topk_weights[: len(x)], weights, before)


@pytest.mark.parametrize(
    ("experts", "top_k", "renormalize", "shared"), [(128, 8, True, False), (512, 10, True, True), (6, 3, False, True)]
)
def test_routing_of_a_column_slice_with_a_padding_row(gpu, experts, top_k, renormalize, shared):
    logits = randn(4, experts + 8, dtype=F32)[:, 2 : 2 + experts + shared]
    logits[1], logits[3] = logits[1] - 10, torch.nan  # one row is all negative
    want_ids, want_weights = reference.select_experts(logits[:3, :experts], top_k, renormalize)
    if shared:
        want_weights = torch.cat([want_weights, logits[:3, -1:].sigmoid()], 1)
    for kernels in (reference, gpu):
        topk_ids, topk_weights = kernels.select_experts(logits, top_k, renormalize, shared)
        assert topk_ids[:3].tolist() == [row + [experts] * shared for row in want_ids.tolist()]
        assert_near(topk_weights[:3], want_weights)
    assert len(set(topk_ids[3].tolist()) & set(range(experts + shared))) == top_k + shared


@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top_k", "renormalize", "shared"),
    [(256, 8, 4, 8, True, True), (160, 1, 1, 8, True, False), (15, 5, 2, 6, False, True)],
)
def test_grouped_routing_with_a_padding_row(gpu, experts, groups, top_groups, top_k, renormalize, shared):
    moe = MoeShape(experts, top_k, renormalize, 0, frozenset(), None, groups, top_groups, scale=2.5)
    logits, bias = randn(6, experts, dtype=F32), randn(experts, dtype=F32) / 4 - 1  # most scores are negative
    logits[5] = torch.nan
    topk_ids, topk_weights = gpu.select_grouped_experts(logits, bias, moe, shared)
    want_ids, want_weights = reference.select_grouped_experts(logits[:5], bias, moe, shared)
    assert topk_ids[:5].tolist() == want_ids.tolist()
    assert_near(topk_weights[:5], want_weights)
    assert len(set(topk_ids[5].tolist()) & set(range(experts + shared))) == top_k + shared


@pytest.mark.parametrize(
    ("tokens", "experts", "width", "dtype"),
    [(1, 32, 2880, HALF), (37, 7, 300, F32), (129, 65, 576, HALF), (1030, 128, 200, HALF)],
)
def test_the_routers_partial_sums_choose_the_experts_that_their_total_does(gpu, tokens, experts, width, dtype):
    x, weight = randn(tokens, width, dtype=dtype), randn(experts, width, dtype=dtype) / width**0.5
    for bias in None, randn(experts, dtype=dtype):
        logits = gpu.router_logits(x, weight, bias)
        assert_near(logits.sum(0), reference.router_logits(x, weight, bias)[0])
    logits, moe = logits[:, :3].contiguous(), MoeShape(experts, 4, True, 0, frozenset())
    for select in (
        lambda kernels: kernels.select_experts(logits, 4, True, shared=True),
        lambda kernels: kernels.select_grouped_experts(logits, bias.float(), moe, False),
    ):
        assert select(gpu)[0].tolist() == select(reference)[0].tolist()
        assert_near(select(gpu)[1], select(reference)[1])


def test_each_expert_may_scale_its_weight(gpu):
    logits, scales = randn(3, 20, dtype=F32), randn(20, dtype=F32)
    topk_ids, unscaled = reference.select_experts(logits, 4, True)
    for kernels in reference, gpu:
        assert_near(kernels.select_experts(logits, 4, True, scales=scales)[1], unscaled * scales[topk_ids])


def test_equal_logits_go_to_the_first_experts(gpu):
    logits = torch.ones_like(randn(1, 40, dtype=HALF))
    logits[0, 33] = 2
    assert gpu.select_experts(logits, 3, True)[0].tolist() == [[33, 0, 1]]


@pytest.mark.parametrize(
    ("fp8", "limit"), [*((False, limit) for limit in TILES_16_BIT), *((True, limit) for limit in TILES_FP8)]
)
def test_each_row_of_the_tile_tables(gpu, fp8, limit):
    """On a GPU the experts have Qwen3.5-35B-A3B's size. The interpreter is slow, so it gets small ones."""
    tiles = (TILES_FP8 if fp8 else TILES_16_BIT)[limit]
    experts, top_k, width, inner = (25 if isinstance(tiles, Matvec) else 4, 2, 144, 24)
    if not INTERPRETED:
        experts, top_k, width, inner = 73, 8, 2048, 512
    tokens = max(int(min(limit, 70 if INTERPRETED else 300) * experts / (top_k + 1)), 1)
    weights = random_experts(experts, width, inner, group_size=128 if fp8 else None)
    if fp8 or not is_hopper(torch.device(DEVICE)):
        assert choose_tiles(tokens, top_k + 1, weights[1]) is tiles
    x = randn(max(tokens - 1, 1), width, dtype=HALF)
    check_with_uneven_loads_and_a_padding_row(gpu, x, experts, top_k, weights, True, tiles)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "inner"), [(2048, 512), (320, 192), (2816, 1216)])
@pytest.mark.parametrize("limit", TILES_HOPPER)
def test_each_row_of_hoppers_table(gpu, limit, width, inner):
    if not is_hopper(torch.device(DEVICE)):
        pytest.skip("needs a Hopper GPU")
    experts, top_k = 129, 8
    tokens, weights = max(int(min(limit, 300) * experts / (top_k + 1)), 1), random_experts(experts, width, inner)
    assert choose_tiles(tokens, top_k + 1, weights[1]) is TILES_HOPPER[limit]
    x = randn(max(tokens - 1, 1), width, dtype=HALF)
    check_with_uneven_loads_and_a_padding_row(gpu, x, experts, top_k, weights, True, TILES_HOPPER[limit])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24, 2000])
def test_gemma_4s_experts(gpu, tokens):
    x, weights, mlp = 2 * randn(tokens, 2816, dtype=HALF), random_experts(32, 2816, 704), ExpertMlp("gelu")
    topk_ids, topk_weights = reference.select_experts(randn(tokens, 32, dtype=F32), 8, True)
    want = reference.fused_moe(x.float(), topk_ids, topk_weights, *(each.float() for each in weights), mlp=mlp)
    assert_near(gpu.fused_moe(x, topk_ids.int(), topk_weights, *weights, mlp=mlp), want)


@pytest.mark.parametrize("tokens", [3, 700])
def test_sorted_pairs_come_back_to_their_tokens(gpu, tokens):
    from vattn.workers.kernels.triton_ops.moe.sorted_pairs import sort_pairs, sum_sorted

    topk_ids, topk_weights = reference.select_experts(randn(tokens, 6, dtype=F32), 3, True)
    ranges, tokens_at, places = sort_pairs(topk_ids.int(), 7)  # the last expert has no pair
    counts = topk_ids.flatten().bincount(minlength=7)
    assert ranges.tolist() == torch.stack([counts.cumsum(0) - counts, counts], 1).tolist()
    assert places.sort().values.tolist() == list(range(3 * tokens))
    assert torch.equal(torch.arange(7, device=DEVICE).repeat_interleave(counts)[places], topk_ids.flatten())
    x, residual = randn(tokens, 40, dtype=F32), randn(tokens, 40, dtype=F32)
    want = residual + x  # the weights add up to 1
    assert_near(sum_sorted(x[tokens_at], places, topk_weights, None), x)
    assert_near(sum_sorted(x[tokens_at], places, topk_weights, residual), want)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "width", "inner", "dtype", "group_size"),
    [
        # On a GPU, this one's second launch needs more warps.
        (1, 89, 10, *((8, 8) if INTERPRETED else (256, 768)), HALF, None),
        (1, 25, 2, 24, 40, HALF, 0),
        (1, 25, 2, 24, 40, HALF, 32),
        (1, 25, 2, 24, 50, HALF, None),  # rows that are not whole vectors go to the grouped kernels
        (37, 6, 3, 72, 50, F32, None),
        (3, 4, 1, 72, 50, HALF, 0),
        (9, 4, 1, 72, 96, HALF, 32),
        (40, 4, 1, 256, 96, HALF, 0),
    ],
)
def test_odd_sizes_and_other_scales(gpu, tokens, experts, top_k, width, inner, dtype, group_size):
    weights = random_experts(experts, width, inner, dtype, group_size)
    check_with_uneven_loads_and_a_padding_row(gpu, randn(tokens, width, dtype=dtype), experts, top_k, weights, False)


@pytest.mark.parametrize(("tokens", "group_size"), [(1, None), (9, None), (9, 0)])
@pytest.mark.parametrize("activation", ["gelu", "clamped"])
def test_other_activations_and_biases(gpu, activation, tokens, group_size):
    from vattn.workers.kernels.triton_ops.activation import activate

    experts, width, inner = 9, 72, 40
    weights, x = random_experts(experts, width, inner, group_size=group_size), randn(tokens, width, dtype=HALF)
    biases = [randn(experts, size, dtype=HALF) for size in (2 * inner, width) if activation == "clamped"]
    mlp, routes = ExpertMlp(activation, 0.7, *biases), gpu.select_experts(randn(tokens, experts, dtype=F32), 2, True)
    want = (reference if group_size is None else fp8_reference).fused_moe(x, *routes, *weights, mlp=mlp)
    assert_near(gpu.fused_moe(x, *routes, *weights, mlp=mlp), want)
    assert_near(activate(x, mlp), reference.activate(x, mlp))


def test_grouping_gives_each_pair_one_place_in_a_block_of_its_expert(gpu):
    from vattn.workers.kernels.triton_ops.moe.grouped import group_pairs

    topk_ids = randn(1700, 9, dtype=F32).topk(3).indices.int()  # more pairs than the kernel reads at a time
    topk_ids[topk_ids == 4] = 8
    blocks, block_pairs = (each.tolist() for each in group_pairs(topk_ids, 9, 16))
    found = [
        (pair, expert) for (expert, rows), row in zip(blocks, block_pairs, strict=True) for pair in row[: max(rows, 0)]
    ]
    assert sorted(found) == list(enumerate(topk_ids.flatten().tolist()))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24])
def test_in_a_graph_the_experts_wait_for_their_routing_and_give_the_same_bits(gpu, tokens):
    from tests.workers.kernels.slow_copy import slow_copy

    weights, x = random_experts(64, 2048, 768), randn(tokens, 2048, dtype=HALF)
    logits, residual = randn(tokens, 64, dtype=F32), torch.zeros_like(x)

    def layer():
        gpu.fused_moe(x, *gpu.select_experts(slow_copy(logits), 8, True), *weights, residual)

    layer()  # compiles
    graph = torch.cuda.CUDAGraph()  # in which the host leaves no gaps between the kernels
    with torch.cuda.graph(graph):
        layer()
    for _ in range(3):
        x.normal_(), logits.normal_(), residual.zero_()
        graph.replay()
        replayed = residual.clone()
        assert_experts(replayed, x, *reference.select_experts(logits, 8, True), weights, None)
        residual.zero_()
        layer()
        assert torch.equal(residual, replayed)
