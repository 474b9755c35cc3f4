"""Every kernel that has a variant for expert parallelism compiles for Hopper in it. This needs no GPU."""

from tests.workers.kernels import test_architectures
from tests.workers.kernels.simulated_gpu import SimulatedGpu
from tests.workers.kernels.test_architectures import F32, I32, assert_kernels_fit, fp8_weight, packed_weight
from vattn.workers.kernels import fp8_gpu
from vattn.workers.kernels.expert_mlp import ExpertMlp, HeldExperts
from vattn.workers.kernels.packed import gpu as packed
from vattn.workers.kernels.packed.layout import Encoding

pytestmark = test_architectures.pytestmark


def test_the_kernels_for_a_share_of_the_experts_compile(monkeypatch):
    gpu, shapes = SimulatedGpu(90, monkeypatch), ((5, 512, 1024), (5, 1024, 256))
    mlp = ExpertMlp("clamped", 7.0, gpu.empty(5, 512), gpu.empty(5, 1024), HeldExperts(5, 5, 32))
    in_fp8 = [fp8_weight(gpu, *shape, group_size=128) for shape in shapes]
    in_4_bits = [packed_weight(gpu, Encoding.INT4, 128, *shape, ordered=True) for shape in shapes]
    for kernels, weights, tokens in (fp8_gpu, in_fp8, 1), (fp8_gpu, in_fp8, 400), (packed, in_4_bits, 1):
        routes = gpu.empty(tokens, 4, dtype=I32), gpu.empty(tokens, 4, dtype=F32)
        kernels.fused_moe(gpu.empty(tokens, 1024), *routes, *weights, mlp=mlp)
    assert_kernels_fit(gpu, 90)
