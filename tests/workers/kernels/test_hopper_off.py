"""Which kernels of csrc/ the launchers build on Hopper, with --hopper-kernels and without."""

import contextvars
import functools

import pytest
import torch

from tests.workers.kernels.simulated_gpu import SMS, SimulatedGpu
from tests.workers.recurrent.support import Sizes, gpu_states
from vattn.workers.attention.choice import choose_backend
from vattn.workers.attention.decode import SplitKvDecode
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.kernels.capabilities import HOPPER_KERNELS
from vattn.workers.kernels.hopper import compiler, delta_decode, expert_matmul
from vattn.workers.kernels.triton_ops.moe import experts
from vattn.workers.kernels.triton_ops.moe.tiles import TILES_HOPPER
from vattn.workers.layers.quant.matmul import suits_hopper_kernels

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, a whole engine is tested")
BF16 = torch.bfloat16


@pytest.mark.parametrize("enabled", [True, False])
def test_the_setting_reaches_every_choice_of_a_hopper_kernel(enabled, monkeypatch):
    gpu = SimulatedGpu(90, monkeypatch)

    def choices():
        HOPPER_KERNELS.set(enabled)
        return [
            isinstance(choose_backend("auto", gpu.device, BF16, 256, sliding=False), HopperPrefill),
            bool(SplitKvDecode(32, BF16, gpu.empty(256, 8192, 8, 128), SMS)._hopper),
            suits_hopper_kernels(gpu.empty(4096, 4096), BF16),
            experts.tile_table(8, gpu.empty(128, 2048, 768)) is TILES_HOPPER,
            delta_decode.supports(*gpu_states(256, Sizes(16, 48, 128, 128), BF16, gpu.empty)[:2]),
        ]

    assert contextvars.copy_context().run(choices) == [enabled] * 5


def test_a_small_step_starts_building_the_experts_kernels_for_large_ones(monkeypatch):
    gpu = SimulatedGpu(90, monkeypatch)
    monkeypatch.setattr(compiler, "_all_kernels", [])
    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: b"")
    for module, name in (expert_matmul, "kernel_for"), (experts, "_hopper_table"):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    down = gpu.empty(128, 2048, 768)
    experts.choose_tiles(1, 8, down)
    built, large = list(compiler._all_kernels), experts.choose_tiles(8192, 8, down)
    assert expert_matmul.kernel_for(BF16, large.gate_up, "silu") in built
    assert expert_matmul.kernel_for(BF16, large.down, None) in built
