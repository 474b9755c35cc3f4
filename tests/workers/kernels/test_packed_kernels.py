"""The kernels for 4-bit weights against plain torch, on a GPU or in Triton's interpreter."""

import pytest
import torch

from tests.workers.kernels.support import DEVICE, HALF, INTERPRETED, assert_near, randn
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.expert_mlp import ExpertMlp
from vattn.workers.kernels.packed import gpu, hopper, reference
from vattn.workers.kernels.packed.layout import BLOCK, Encoding, PackedWeight
from vattn.workers.kernels.reference import silu_mul

pytestmark = [] if INTERPRETED else pytest.mark.gpu
INT4, MXFP4, NVFP4 = Encoding


@pytest.fixture(params=[gpu] if INTERPRETED else [gpu, hopper], ids=lambda module: module.__name__.rpartition(".")[2])
def kernels(request):
    if request.param is hopper and not is_hopper(torch.device(DEVICE)):
        pytest.skip("needs a Hopper GPU")
    return request.param


def random_packed(encoding, group_size, *shape, ordered=False, dtype=HALF):
    """Every code, zero point and scale is random, the padding's too. An order has columns of no input in its midst."""
    inputs, columns = shape[-1], shape[-1] + BLOCK if ordered else None
    weight = PackedWeight.allocate(
        lambda shape, dtype: torch.empty(shape, dtype=dtype, device=DEVICE), encoding, shape, group_size, dtype, columns
    )
    weight.values.view(torch.uint8).random_()
    low, high, typical = {INT4: (0, 16, 6), MXFP4: (118, 122, 0.03), NVFP4: (0, 0x7F, 300)}[encoding]
    weight.scales.random_(low, high)
    if encoding is INT4:
        weight.scales[..., 0].normal_()
    weight.channel_scales.uniform_(0.5, 1.5).div_(typical * inputs**0.5)
    if ordered:
        order = torch.rand(weight.order.shape, device=DEVICE).argsort()
        weight.order.copy_(order.masked_fill(order >= inputs, -1))
    return weight


@pytest.mark.parametrize("dtype", sorted({HALF, torch.float16}, key=str), ids=str)
@pytest.mark.parametrize(("encoding", "group_size"), [(INT4, 64), (MXFP4, 32), (NVFP4, 16)])
def test_every_code_is_widened_exactly(kernels, encoding, group_size, dtype):
    """The identity matrix reads the weights out one by one. NVFP4's scales include the subnormal ones."""
    torch.manual_seed(0)
    weight = random_packed(encoding, group_size, 64, BLOCK, dtype=dtype)
    weight.channel_scales.fill_(1)
    got = kernels.matmul(torch.eye(BLOCK, dtype=dtype, device=DEVICE), weight, None)
    torch.testing.assert_close(got, weight.dequantize().T.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("encoding", "group_size", "rows", "outputs", "inputs", "ordered", "biased"),
    [
        (INT4, 128, 3, 80, 1152, False, True),  # the inputs are split, unevenly
        (NVFP4, 16, 20, 72, 272, False, False),
        (MXFP4, 32, 150, 136, 200, False, True),
        (INT4, 16, 40, 128, 100, True, False),
        (NVFP4, 16, gpu.MIN_ROWS_FOR_CUBLAS, 72, 144, False, True),
        (INT4, 64, gpu.MIN_ROWS_FOR_CUBLAS, 64, 192, not INTERPRETED, False),  # the interpreter gathers slowly
        *(
            []
            if INTERPRETED
            else [
                (INT4, 128, 1, 6144, 4096, False, False),
                (INT4, 32, 24, 1040, 2880, False, True),  # the last tile overlaps, and the last block is half full
                (MXFP4, 32, 333, 8192, 1024, False, False),  # a thread block has several tiles
                (INT4, 128, hopper.MIN_ROWS_FOR_CUBLAS, 512, 256, False, False),
            ]
        ),
    ],
)
def test_a_matmul_widens_its_weights(kernels, encoding, group_size, rows, outputs, inputs, ordered, biased):
    torch.manual_seed(0)
    weight = random_packed(encoding, group_size, outputs, inputs, ordered=ordered)
    x, bias = randn(rows, inputs, dtype=HALF), randn(outputs, dtype=HALF) if biased else None
    got = kernels.matmul(x, weight, bias)
    assert got.dtype == HALF
    exact = x.float(), weight, bias.float() if biased else None
    assert_near(got, reference.matmul(*exact))
    if rows < 100 or not INTERPRETED:
        assert_near(kernels.partial_sums(x, weight, bias).sum(0).to(HALF), reference.matmul(*exact))
        # Among a thousand rows, some have gates that are all small, which magnifies the rounding of the weights.
        gated = reference.silu_gated(*exact) if rows < 1000 else silu_mul(got.float())
        assert_near(kernels.silu_gated(x, weight, bias), gated)
    assert INTERPRETED or torch.equal(kernels.matmul(x, weight, bias), got), "the same inputs gave other bits"


@pytest.mark.parametrize(
    ("encoding", "group_size", "experts", "tokens", "ordered"),
    [(INT4, 32, 16, 2, True), (NVFP4, 16, 4, 10, True), (MXFP4, 32, 4, 100, False)],  # the first groups no pairs
)
def test_experts_widen_their_weights(kernels, encoding, group_size, experts, tokens, ordered):
    torch.manual_seed(0)
    gate_up = random_packed(encoding, group_size, experts, 2 * 32, 64, ordered=ordered)
    down = random_packed(encoding, group_size, experts, 64, 32, ordered=ordered)
    x, residual = randn(tokens, 64, dtype=HALF), randn(tokens, 64, dtype=HALF) / 8 if ordered else None
    shares, chosen = torch.rand(tokens, experts - 1, device=DEVICE).topk(2)  # so the last expert gets no token
    want = reference.fused_moe(x.float(), chosen, shares, gate_up, down, residual.float() if ordered else None)
    got = kernels.fused_moe(x, chosen.int(), shares, gate_up, down, residual)
    assert_near(got, want)


@pytest.mark.parametrize("tokens", [1, 9])
def test_gpt_oss_experts_have_biases_and_their_own_activation(kernels, tokens):
    torch.manual_seed(0)
    weights, x = [random_packed(MXFP4, 32, 8, 64, inputs) for inputs in (64, 32)], randn(tokens, 64, dtype=HALF)
    mlp = ExpertMlp("clamped", 0.7, *randn(2, 8, 64, dtype=HALF))
    shares, chosen = torch.rand(tokens, 8, device=DEVICE).topk(2)
    got = kernels.fused_moe(x, chosen.int(), shares, *weights, mlp=mlp)
    assert_near(got, reference.fused_moe(x, chosen, shares, *weights, mlp=mlp))


@pytest.mark.gpu  # it is too large for the interpreter
@pytest.mark.parametrize("tokens", [1, 24, 150, 1500])
@pytest.mark.parametrize(
    ("encoding", "group_size", "activation"), [(MXFP4, 32, "clamped"), (INT4, 64, "silu"), (NVFP4, 16, "gelu")]
)
def test_experts_with_uneven_loads_and_several_tiles(kernels, encoding, group_size, activation, tokens):
    """The first expert gets nearly every token, and the last gets none."""
    experts, width, inner = 16, 832, 320
    gate_up = random_packed(encoding, group_size, experts, 2 * inner, width)
    down = random_packed(encoding, group_size, experts, width, inner)
    mlp = ExpertMlp(activation, 0.7, randn(experts, 2 * inner, dtype=HALF), randn(experts, width, dtype=HALF))
    x, residual = randn(2, tokens, width, dtype=HALF)
    popularity = torch.arange(1, experts, device=DEVICE) ** -0.7
    shares, chosen = (torch.rand(tokens, experts - 1, device=DEVICE) * popularity).topk(4)
    want = reference.fused_moe(x, chosen, shares, gate_up, down, residual.clone(), mlp)
    assert_near(kernels.fused_moe(x, chosen.int(), shares, gate_up, down, residual, mlp), want)


def test_each_pair_gets_its_tokens_row():
    x, tokens = randn(3, 72, dtype=HALF), torch.tensor([2, 0, 0, 1, 2], dtype=torch.int32, device=DEVICE)
    assert torch.equal(hopper.gather_rows(x, tokens)[: len(tokens)], x[tokens])
