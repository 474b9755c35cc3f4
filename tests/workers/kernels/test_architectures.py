"""Every Triton kernel compiles for every supported architecture, and fits its shared memory. It needs no GPU.

The launchers choose the constants, the tiles and the options, as they do in the engine. The shapes are those of
Llama 3.1 8B, and of Qwen3 30B-A3B for the experts. Each variant takes about a second for each architecture.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.workers.kernels.simulated_gpu import SMS, SimulatedGpu
from tests.workers.kernels.triton_kernels import triton_kernel_names
from tests.workers.recurrent.support import Sizes, gpu_states
from vattn.workers.attention.backend import Scores, Spans
from vattn.workers.attention.decode import SplitKvDecode
from vattn.workers.attention.triton_prefill import TritonPrefill
from vattn.workers.kernels.capabilities import has_fp8
from vattn.workers.kernels.dispatch import fp8_kernels_for, kernels_for
from vattn.workers.kernels.expert_mlp import ExpertMlp
from vattn.workers.kernels.fp8 import FP8, Fp8Weight
from vattn.workers.kernels.hopper import delta_decode
from vattn.workers.kernels.norm_operands import NormedQkv, SumOfNorms
from vattn.workers.kernels.packed import gpu as packed
from vattn.workers.kernels.packed import hopper as packed_hopper
from vattn.workers.kernels.packed.layout import Encoding, PackedWeight
from vattn.workers.kernels.triton_ops.activation import activate
from vattn.workers.kernels.triton_ops.moe import sorted_pairs
from vattn.workers.layers.norm import Normed
from vattn.workers.lora.kernels import add_lora
from vattn.workers.lora.operands import LoraOperands
from vattn.workers.recurrent.gpu_layer import GpuRecurrentLayer
from vattn.workers.recurrent.inputs import RecurrentInputs
from vattn.workers.recurrent.layer import Projections
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.spec.model_shape import MoeShape
from vattn.workers.speculation.attention_gpu import DraftsDecode
from vattn.workers.speculation.kernels.dispatch import speculation_kernels_for
from vattn.workers.speculation.kernels.operands import AcceptInputs
from vattn.workers.speculation.recurrent_gpu import GpuDraftedStates
from vattn.workers.transfer import upload_nested

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernels are compiled and run on it")

# The most that a block can have, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
TENSOR_MEMORY_COLUMNS = 512
BF16, F32, I32 = torch.bfloat16, torch.float32, torch.int32
HIDDEN, INNER, VOCAB = 4096, 14336, 128256
HEADS, KV_HEADS, DIM = 32, 8, 128
EXPERTS, TOP_K, EXPERT_HIDDEN, EXPERT_INNER = 128, 8, 2048, 768


def cache(gpu, dtype):
    """One layer's K and V, in the interleaved layout."""
    return gpu.empty(256, 8192, 32, 2, KV_HEADS, DIM, dtype=dtype)[:, :, 1].unbind(2)


def fp8_weight(gpu, *shape, group_size=0):
    groups = shape[-1] // group_size if group_size else 1
    return Fp8Weight(gpu.empty(*shape, dtype=FP8), gpu.empty(*shape[:-2], groups, shape[-2], dtype=F32), group_size)


def launch_rope(gpu, cache_dtype, rotary_dim=DIM, normed=False):
    qkv, rope, ids = gpu.empty(8, 48 * 128), gpu.empty(8192, rotary_dim, dtype=F32), gpu.empty(8, dtype=I32)
    qkv = NormedQkv(qkv, gpu.empty(40, DIM, dtype=F32), 1e-6) if normed else qkv
    kernels_for(gpu.device).rope_and_cache(qkv, rope, ids, ids, *cache(gpu, cache_dtype))


def launch_latent_rope(gpu):
    """With the shapes of GLM-4.7-Flash."""
    q, kv, ids = gpu.empty(8, 20, 256), gpu.empty(8, 1344)[:, :576], gpu.empty(8, dtype=I32)
    places, rope = (ids, ids, gpu.empty(256, 8192, 47, 1, 576)[:, :, 1]), gpu.empty(8192, 64, dtype=F32)
    kernels, (to_keys, to_values) = kernels_for(gpu.device), gpu.empty(20, 448, 512).tensor_split([192], 1)
    kernels.latent_rope_and_cache(q, kv, gpu.empty(512), 1e-6, rope, True, *places, to_keys, 1.5, True)
    kernels.latent_to_values(gpu.empty(8, 20, 512), to_values, gpu.empty(8, 20, 256))


def launch_moe(gpu, kernels, tokens, gate_up, down):
    routes = kernels_for(gpu.device).select_experts(gpu.empty(2, tokens, EXPERTS, dtype=F32), TOP_K, True)
    kernels.fused_moe(gpu.empty(tokens, EXPERT_HIDDEN), *routes, gate_up, down)


def launch_decode(gpu, dtype, cache_dtype, steps):
    """Each of the steps is a number of requests, and whether they share a prefix."""
    keys, values = cache(gpu, cache_dtype)
    decode = SplitKvDecode(HEADS, dtype, keys, SMS)
    for rows, shared in steps:
        q, prefixes = gpu.empty(rows, HEADS, DIM, dtype=dtype), [(1024, np.arange(rows))] if shared else []
        tables = decode.plan(np.arange(rows), np.full(rows, 2000), prefixes, rows)
        decode(q, keys, values, torch.empty_like(q), upload_nested(torch.device("cpu"), tables))


def launch_decode_with_drafts(gpu, heads, keys):
    decode, q = DraftsDecode(heads, BF16, keys, SMS, max_drafts=31), gpu.empty(8, heads, keys.shape[3])
    tables = decode.plan(np.arange(8) // 4, 2000 + np.arange(8), [(1024, np.arange(8))], 8)
    decode(q, keys, keys, torch.empty_like(q), upload_nested(torch.device("cpu"), tables))


def launch_attention_variant(gpu, heads, kv_heads, dim, rope_dim=0, window=None, scores=None):
    keys, q, table = gpu.empty(256, 8192, kv_heads, dim), gpu.empty(64, heads, dim), gpu.empty(4, dtype=I32)
    spans = Spans([], [], [], 64, 8192, table, table, table, window, scores)
    out = TritonPrefill().attend(q, keys, keys[..., rope_dim:], spans)
    decode = SplitKvDecode(heads, BF16, keys, SMS, bool(scores), rope_dim)
    tables = decode.plan(np.arange(64), np.full(64, 2000), [(1024, np.arange(64))], 64, window)
    decode(q, keys, keys[..., rope_dim:], out, upload_nested(torch.device("cpu"), tables), scores=scores)


@pytest.mark.parametrize(
    ("arch", "shape"),
    [
        (90, (16, 2, 512, 0, None, Scores(softcap=50.0))),  # Gemma 4's full layers, with Gemma 2's cap
        (120, (20, 1, 576, 64)),  # GLM-4.7-Flash
    ],
)
def test_the_widest_heads_fit_hoppers_tiles_and_the_least_shared_memory(arch, shape, monkeypatch):
    launch_attention_variant(gpu := SimulatedGpu(arch, monkeypatch), *shape)
    assert_kernels_fit(gpu, arch)


def test_gpt_oss_experts_compile(monkeypatch):
    gpu = SimulatedGpu(90, monkeypatch)
    kernels, mlp = kernels_for(gpu.device), ExpertMlp("clamped", 7.0, gpu.empty(32, 5760), gpu.empty(32, 2880))
    weights = gpu.empty(32, 5760, 2880), gpu.empty(32, 2880, 2880)
    for tokens in 1, 8:
        routes = gpu.empty(tokens, 4, dtype=I32), gpu.empty(tokens, 4, dtype=F32)
        kernels.fused_moe(gpu.empty(tokens, 2880), *routes, *weights, mlp=mlp)
    activate(gpu.empty(8, 5760), mlp)
    assert_kernels_fit(gpu, 90)


def launch_gated_delta(gpu):
    """With the shapes of Qwen3.5 27B."""
    with mock.patch.object(delta_decode, "supports", return_value=False):  # Hopper takes Triton's for other heads
        layer = GpuRecurrentLayer(*gpu_states(256, Sizes(16, 48, 128, 128), BF16, gpu.empty))
    x, ids = Projections(*gpu.empty(64, 16480).split([10240, 6144, 48, 48], 1)), gpu.empty(64, dtype=I32)
    per_head, table = gpu.empty(48, dtype=F32), gpu.empty(32, 5, dtype=I32)
    weights = GatedDeltaWeights(gpu.empty(10240, 4), per_head, per_head, gpu.empty(128), 1e-6)
    layer(x, weights, ids, ids, RecurrentInputs(gpu.empty(3, dtype=I32), table, table))
    drafted, runs = GpuDraftedStates({0: layer}, 64, 4), gpu.empty(16, 4, dtype=I32)
    drafted.verify(0, x, weights, runs, gpu.empty(64, 6144))
    drafted.commit(runs)


def launch_speculation_kernels(gpu):
    """Each kernel is compiled once. The test of their order has their other variants."""
    kernels, ids, x = speculation_kernels_for(gpu.device), gpu.empty(8, dtype=I32), gpu.empty(8, HIDDEN)
    tokens, floats = gpu.empty(8, dtype=torch.int64), gpu.empty(8, dtype=F32)
    buffers = SimpleNamespace(max_drafts=3, proposals=gpu.empty(8, 4, dtype=torch.int64), max_logits=floats)
    vars(buffers).update(token_ids=tokens, sampled=tokens, positions=ids, num_computed_tokens=ids, outcomes=ids)
    kernels.resolve_tokens(buffers, ids, ids, ids, ids)
    kernels.start_drafts(buffers, ids, ids, 1, 4)
    kernels.lengthened(gpu.empty(140, 5, dtype=I32), ids, ids, 128)
    kernels.keys_at(gpu.empty(8, 4, 2, dtype=I32), ids, ids, ids, 1)
    kernels.store_samples(buffers, ids, tokens, floats)
    kernels.accept(buffers, AcceptInputs(ids, ids, ids, ids, ids, None, ids))
    kernels.copy_rows(x, x, ids, ids)
    kernels.join_norms(*[Normed(x, gpu.empty(HIDDEN), 1e-5)] * 2)
    return kernels, buffers, ids, x


def test_no_kernel_starts_before_speculations_tables_are_written(monkeypatch):
    """Hopper's decode attention reads its segments before it waits."""
    kernels, buffers, ids, x = launch_speculation_kernels(gpu := SimulatedGpu(90, monkeypatch))
    kernels.lengthened(gpu.empty(140, 8, dtype=I32), ids, ids, None)
    kernels.keys_at(gpu.empty(8, 4, 2, dtype=I32), ids, ids, None, 0)
    kernels.accept(buffers, AcceptInputs(ids, ids, ids, ids, ids, ids, None))
    kernels.copy_rows(x, x)
    early = {each.name for each, _, _ in gpu.triton_launches if "griddepcontrol.launch_dependents" in each.asm["ptx"]}
    assert early == {"_copy_rows_kernel", "_join_norms_kernel"}
    assert_kernels_fit(gpu, 90)


def launch_16_and_32_bit_kernels(gpu):
    kernels, x, norm = kernels_for(gpu.device), gpu.empty(8, HIDDEN), gpu.empty(HIDDEN)
    kernels.rms_norm(x, norm, 1e-5)
    kernels.rms_norm(x, norm, 1e-5, gpu.empty(4, 8, HIDDEN))
    both = SumOfNorms(gpu.empty(2, 8, HIDDEN), norm, x[None], norm)
    kernels.add_norm(x, both, norm, 1e-6, gpu.empty(1, dtype=F32), gpu.empty(3, HIDDEN, dtype=F32))
    kernels.cap_logits(gpu.empty(8, VOCAB), 30.0)
    for tokens in 8, 8192:
        kernels.router_logits(gpu.empty(tokens, EXPERT_HIDDEN), gpu.empty(EXPERTS, EXPERT_HIDDEN), gpu.empty(EXPERTS))
    kernels.silu_mul(gpu.empty(8, 2 * INNER))
    kernels.gelu_mul(gpu.empty(8, 2 * INNER))
    kernels.sigmoid_mul(gpu.empty(8, 3 * HIDDEN)[:, -HIDDEN:], x)
    launch_rope(gpu, BF16)
    launch_rope(gpu, BF16, rotary_dim=32, normed=True)
    launch_latent_rope(gpu)
    setting = gpu.empty(8, dtype=F32)
    kernels.max_logit(gpu.empty(8, VOCAB))
    kernels.sample(gpu.empty(8, VOCAB), setting, setting, setting, gpu.empty(8, 2, dtype=I32))
    gate_up, down = gpu.empty(EXPERTS, 2 * EXPERT_INNER, EXPERT_HIDDEN), gpu.empty(EXPERTS, EXPERT_HIDDEN, EXPERT_INNER)
    for tokens in 1, 8, 8192:  # the kernels for a few tokens, and the smallest and the largest grouped tiles
        launch_moe(gpu, kernels, tokens, gate_up, down)
    places = sorted_pairs.sort_pairs(gpu.empty(8, TOP_K, dtype=I32), EXPERTS)[2]  # only Hopper uses these two
    sorted_pairs.sum_sorted(gpu.empty(8 * TOP_K, HIDDEN), places, gpu.empty(8, TOP_K, dtype=F32), x)
    deepseek = MoeShape(256, 8, True, 2048, frozenset(), 2048, groups=8, top_groups=4, scale=2.5)
    kernels.select_grouped_experts(gpu.empty(8, 256, dtype=F32), gpu.empty(256, dtype=F32), deepseek, True)
    launch_decode(gpu, BF16, BF16, [(1, False), (256, False), (64, True)])
    launch_decode(gpu, F32, F32, [(64, True)])
    launch_decode_with_drafts(gpu, HEADS, cache(gpu, BF16)[0])
    launch_attention_variant(gpu, 64, 8, 64, window=128, scores=Scores(sinks=gpu.empty(64, dtype=F32)))  # gpt-oss
    launch_gated_delta(gpu)
    launch_speculation_kernels(gpu)
    tables = gpu.empty(32, 3, dtype=I32), gpu.empty(6144, dtype=I32), gpu.empty(99, 17, dtype=I32)
    add_lora(gpu.empty(8, 6144), x, LoraOperands(gpu.empty(32, 1 << 30), *tables, modules=3, max_rank=64))


def launch_fp8_kernels(gpu):
    """Each tile is compiled once, and the options are spread over the tiles."""
    kernels, x, bias = fp8_kernels_for(gpu.device), gpu.empty(16, INNER), gpu.empty(HIDDEN)
    gate_up, down = fp8_weight(gpu, 2 * INNER, HIDDEN), fp8_weight(gpu, HIDDEN, INNER, group_size=128)
    kernels.matmul(gpu.empty(1, HIDDEN), gate_up, None, gated=True)
    kernels.matmul(x, down, bias, residual=gpu.empty(16, HIDDEN))
    kernels.matmul(kernels.quantize(gpu.empty(256, INNER)), down, bias, residual=gpu.empty(256, HIDDEN))
    normed = kernels.rms_norm_quantize(gpu.empty(2048, HIDDEN), gpu.empty(HIDDEN), 1e-5)
    kernels.matmul(normed, gate_up, None, gated=True)
    kernels.gated_matmul_quantize(normed, gate_up, None)
    for tokens, group_size in (1, 128), (8, 0), (8192, 128):
        gate_up = fp8_weight(gpu, EXPERTS, 2 * EXPERT_INNER, EXPERT_HIDDEN, group_size=group_size)
        down = fp8_weight(gpu, EXPERTS, EXPERT_HIDDEN, EXPERT_INNER, group_size=group_size)
        launch_moe(gpu, kernels, tokens, gate_up, down)
    launch_rope(gpu, FP8)
    scratch = gpu.empty(2, 4, 1024, KV_HEADS, DIM).unbind()
    kernels.dequantize_cache(*cache(gpu, FP8), gpu.empty(4, 3, dtype=I32), *scratch)
    launch_decode(gpu, BF16, FP8, [(64, True)])


def packed_weight(gpu, encoding, group_size, *shape, ordered=False):
    def empty(shape, dtype):
        return gpu.empty(*shape, dtype=dtype)

    return PackedWeight.allocate(empty, encoding, shape, group_size, BF16, shape[-1] if ordered else None)


def launch_4_bit_kernels(gpu):
    """Each encoding is compiled once. The first matmul is the one that needs the most shared memory."""
    packed.matmul(gpu.empty(512, INNER), packed_weight(gpu, Encoding.INT4, 16, HIDDEN, INNER), gpu.empty(HIDDEN))
    packed.matmul(gpu.empty(2048, INNER), packed_weight(gpu, Encoding.NVFP4, 16, HIDDEN, INNER, ordered=True), None)
    gate_up = packed_weight(gpu, Encoding.MXFP4, 32, EXPERTS, 2 * EXPERT_INNER, EXPERT_HIDDEN)
    launch_moe(gpu, packed, 8, gate_up, packed_weight(gpu, Encoding.MXFP4, 32, EXPERTS, EXPERT_HIDDEN, EXPERT_INNER))
    packed_hopper.gather_rows(gpu.empty(8, HIDDEN), gpu.empty(64, dtype=I32))


def test_hoppers_4_bit_matmul_compiles(monkeypatch):
    gpu = SimulatedGpu(90, monkeypatch)
    packed_hopper.partial_sums(gpu.empty(24, INNER), packed_weight(gpu, Encoding.INT4, 128, HIDDEN, INNER), None)
    gate_up = packed_weight(gpu, Encoding.MXFP4, 32, EXPERTS, 2 * EXPERT_INNER, EXPERT_HIDDEN)
    down = packed_weight(gpu, Encoding.MXFP4, 32, EXPERTS, EXPERT_HIDDEN, EXPERT_INNER)
    launch_moe(gpu, packed_hopper, 2048, gate_up, down)
    assert [kernel._code.result()[:4] for kernel, _, _ in gpu.cuda_launches] == [b"\x7fELF"] * 3


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_triton_kernel_compiles_and_fits(arch, monkeypatch):
    gpu = SimulatedGpu(arch, monkeypatch)
    launch_16_and_32_bit_kernels(gpu)
    launch_4_bit_kernels(gpu)
    if has_fp8(gpu.device):
        launch_fp8_kernels(gpu)
        assert {kernel.name for kernel, _, _ in gpu.triton_launches} == triton_kernel_names()
    assert_kernels_fit(gpu, arch)


def assert_kernels_fit(gpu, arch):
    for kernel, _, _ in gpu.triton_launches:
        assert f".target sm_{arch}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_BYTES[arch], (kernel.name, kernel.src.constants)
        assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, (kernel.name, kernel.src.constants)
        # A kernel that may start early, and never waits, would read what the one before it has yet to write.
        assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]), kernel.name
