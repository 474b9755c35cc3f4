"""The experts' kernels on a rank that holds only some of them. Without a GPU, test_interpreter.py runs these tests."""

import pytest
import torch

from tests.workers.kernels.support import DEVICE, HALF, INTERPRETED, randn
from tests.workers.kernels.test_experts import exact_in_fp8, random_experts
from tests.workers.kernels.test_packed_kernels import random_packed
from vattn.workers.kernels import fp8_reference, gpu, reference
from vattn.workers.kernels.expert_mlp import ExpertMlp, HeldExperts
from vattn.workers.kernels.packed import gpu as packed
from vattn.workers.kernels.packed import reference as packed_reference
from vattn.workers.kernels.packed.layout import Encoding
from vattn.workers.kernels.triton_ops.moe import experts
from vattn.workers.kernels.triton_ops.moe.grouped import group_pairs

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
WIDTH, INNER = (32, 16) if INTERPRETED else (2048, 768)
FIRST, SIZE = 2, 3  # so other ranks have experts both before and after this one's


@pytest.fixture(autouse=True)
def _buffers_start_as_garbage(monkeypatch):
    """A kernel that used a row which none has written would get NaN, or an index far outside its tensor."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        out = new_empty(*arguments, **options)
        return out.fill_(torch.nan if out.is_floating_point() else torch.iinfo(out.dtype).max)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    torch.manual_seed(0)


def experts_in(form):
    """The kernel, its definition, and this rank's weights."""
    if form == "4-bit":
        shapes = (2 * INNER, WIDTH), (WIDTH, INNER)
        weights = [random_packed(Encoding.INT4, 32, SIZE, *shape, ordered=True) for shape in shapes]
        return packed.fused_moe, packed_reference.fused_moe, weights
    weights = random_experts(SIZE, WIDTH, INNER, group_size=32 if form == "fp8" else None)
    return gpu.fused_moe, (fp8_reference if form == "fp8" else reference).fused_moe, weights


@pytest.mark.parametrize(
    ("form", "tokens", "total"),
    [
        *((form, 3, total) for form in ("16-bit", "fp8", "4-bit") for total in (40, 7)),  # 40 groups no pairs
        ("fp8", 39, 7),  # whose activations are quantised too
    ],
)
def test_a_rank_adds_only_its_own_experts_with_their_biases(form, tokens, total, monkeypatch):
    if total == 40:
        choose_tiles = experts.choose_tiles
        monkeypatch.setattr(experts, "choose_tiles", lambda _, *others: choose_tiles(1, *others))
    kernel, definition, weights = experts_in(form)
    biases = [randn(SIZE, size, dtype=HALF) for size in (2 * INNER, WIDTH)]
    mlp = ExpertMlp("clamped", 0.7, *biases, HeldExperts(FIRST, SIZE, total))
    x, shares = exact_in_fp8(randn(tokens, WIDTH, dtype=HALF)), torch.rand(tokens, 3, device=DEVICE) + 0.1
    chosen = torch.tensor([[0, 5, 1], [1, 4, 6], [4, 3, 2]] * (tokens // 3), dtype=torch.int32, device=DEVICE)
    got, want = (run(x, chosen, shares, *weights, mlp=mlp).view(-1, 3, WIDTH) for run in (kernel, definition))
    assert not got[:, 0].any(), "these tokens chose no expert of this rank"
    got, want = got[:, 1:].float(), want[:, 1:].float()
    # Where the inner rows are quantised, a difference in the last bit rounds some numbers the other way.
    assert ((got - want).norm(dim=2) / want.norm(dim=2)).max() < (0.06 if tokens > 3 else 0.01)


@pytest.mark.parametrize("first", [0, 3, 6, 9])  # no token chooses those from 9 on
def test_grouping_places_only_this_ranks_pairs_and_marks_the_other_blocks_as_empty(first):
    chosen = torch.rand(700, 9, device=DEVICE).topk(3).indices.int()  # more pairs than the kernel reads at a time
    blocks, block_pairs = (each.tolist() for each in group_pairs(chosen, 3, 16, HeldExperts(first, 3, 12)))
    found = [(pair, n) for (n, rows), row in zip(blocks, block_pairs, strict=True) for pair in row[: max(rows, 0)]]
    assert sorted(found) == [(pair, n) for pair, n in enumerate((chosen - first).flatten().tolist()) if 0 <= n < 3]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24, 200])
@pytest.mark.parametrize("form", ["16-bit", "fp8", "4-bit"])
def test_one_graph_serves_any_routing(form, tokens):
    kernel, _, weights = experts_in(form)
    x, logits = randn(tokens, WIDTH, dtype=HALF), randn(tokens, 16, dtype=torch.float32)

    def layer():
        return kernel(x, *gpu.select_experts(logits, 4, True), *weights, mlp=ExpertMlp(held=HeldExperts(2, SIZE, 16)))

    layer()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer()
    for preference in 20, -20, 0:  # Every token chooses this rank's experts, then none does, then some do.
        logits.normal_()[:, 2 : 2 + SIZE] += preference
        graph.replay()
        assert torch.equal(replayed, layer())
        assert not preference or replayed.any().item() == (preference > 0)
