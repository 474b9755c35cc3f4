"""Which kernels a block launches on Hopper. Stand-ins in plain torch take the place of the CUDA kernels."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.families import FULL, GEMMA4_MOE, LINEAR, save_family
from vattn.workers.execution.loader import load_model
from vattn.workers.kernels import fp8_reference, reference
from vattn.workers.layers.deferred import Residual
from vattn.workers.layers.quant import fp8, matmul, unquantized
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import read_model_config

HIDDEN, INTERMEDIATE = 128, 256
ACTIVATIONS = ("+silu", "+gelu")


class Launches(TorchFunctionMode):
    """Notes the names of the kernels that are called, but not of those that a kernel calls in turn."""

    def __init__(self):
        super().__init__()
        self.names, self.inside = [], False

    def run(self, name, kernel, *arguments, **options):
        if self.inside:
            return kernel(*arguments, **options)
        self.names.append(name)
        self.inside = True
        result = kernel(*arguments, **options)
        self.inside = False
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear or func is torch.Tensor.addmm_:
            return self.run(func.__name__, func, *args)
        return func(*args, **kwargs or {})


@pytest.fixture
def launches(monkeypatch):
    launches = Launches()

    class Skinny:
        def __init__(self, dtype, weight, scales=None, bias=None):
            self.dtype, self.weight, self.scales, self.bias = dtype, weight, scales, 0 if bias is None else bias

        def multiply(self, x, gated, gelu=False):
            result = x.float() @ self.weight.float().T * (1 if self.scales is None else self.scales) + self.bias
            return ((reference.gelu_mul if gelu else reference.silu_mul)(result) if gated else result).to(self.dtype)

        def __call__(self, x, gated=False, residual=None, gelu=False):
            normed = isinstance(x, tuple)
            name = "norm+" * normed + "skinny" + ACTIVATIONS[gelu] * gated + "+add" * (residual is not None)
            result = launches.run(name, lambda: self.multiply(reference.rms_norm(*x) if normed else x, gated, gelu))
            return result if residual is None else residual.add_(result)

    class Tiled(Skinny):
        def tiling_for(self, x, gated):
            return len(x) == 256 and (gated or x.shape[1] == INTERMEDIATE)

        def __call__(self, x, tiling, gated, scales=None, gelu=False):
            x = x if scales is None else x.float() * scales
            result = launches.run("tiled" + ACTIVATIONS[gelu] if gated else "split_k", self.multiply, x, gated, gelu)
            return result if gated else torch.stack([result / 2] * 2)

    class Narrow(Skinny):
        def __init__(self, weight, bias):
            super().__init__(weight.dtype, weight, bias=bias)

        def suits(self, rows, may_split=False):
            return 16 < rows <= 96

        def __call__(self, x, gated=False, gelu=False):
            return launches.run("narrow" + ACTIVATIONS[gelu] * gated, self.multiply, x, gated, gelu)

        def partial_sums(self, x):
            return torch.stack([launches.run("narrow_split_k", self.multiply, x, False) / 2] * 2)

    monkeypatch.setattr(unquantized, "NarrowMatmul", Narrow)
    for module in (unquantized, fp8):
        monkeypatch.setattr(module, "SkinnyMatmul", Skinny)
        monkeypatch.setattr(module, "TiledMatmul", Tiled)
    monkeypatch.setattr(matmul, "has_hopper_kernels", lambda _: True)
    for module, names in [
        (reference, ["rms_norm", "add_norm", "silu_mul", "gelu_mul"]),
        (reference, ["router_logits", "select_experts", "select_grouped_experts", "fused_moe"]),
        (fp8_reference, ["quantize", "rms_norm_quantize", "gated_matmul_quantize", "matmul"]),
    ]:
        for name in names:
            kernel = getattr(module, name)
            monkeypatch.setattr(module, name, lambda *a, n=name, f=kernel, **k: launches.run(n, f, *a, **k))
    return launches


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    shape = {"intermediate_size": INTERMEDIATE, "num_hidden_layers": 1, "initializer_range": 0.05}
    return read_model_config(save_family(tmp_path_factory.mktemp("llama"), "llama", **shape))


class NoAttention:
    def __call__(self, layer, qkv):
        return getattr(qkv, "qkv", qkv)[:, :HIDDEN]

    def gated_delta(self, layer, qkv, z, b, a, weights):
        return z

    def output_rows(self, layer, x):
        return x


def load(config, dtype, quantization=None):
    settings = {"device": "cpu", "load_format": "auto", "kv_cache_dtype": "auto", "enable_expert_parallel": False}
    return load_model(SimpleNamespace(model=config, dtype=dtype, quantization=quantization, **settings), Shard(), None)


@pytest.mark.parametrize(
    ("dtype", "quantization", "rows", "kernels"),
    [
        ("bfloat16", None, 16, "norm+skinny skinny+add norm+skinny+silu skinny+add"),
        ("bfloat16", "fp8", 16, "norm+skinny skinny+add norm+skinny+silu skinny+add"),
        ("float16", None, 1, "rms_norm skinny skinny+add rms_norm skinny+silu skinny+add"),
        ("bfloat16", None, 17, "rms_norm narrow narrow_split_k rms_norm narrow+silu narrow_split_k"),
        ("bfloat16", None, 129, "rms_norm linear addmm_ rms_norm linear silu_mul addmm_"),
        ("bfloat16", None, 256, "rms_norm linear addmm_ rms_norm tiled+silu split_k"),
        (
            "bfloat16",
            "fp8",
            17,
            "rms_norm_quantize matmul quantize matmul rms_norm_quantize gated_matmul_quantize matmul",
        ),
        (
            "bfloat16",
            "fp8",
            256,
            "rms_norm_quantize matmul quantize matmul rms_norm_quantize tiled+silu quantize matmul",
        ),
    ],
)
def test_a_block_fuses_what_it_can_and_computes_the_same(config, launches, dtype, quantization, rows, kernels):
    token_ids, model = torch.arange(rows), load(config, dtype, quantization)
    want = load(config, "float32").forward(token_ids, NoAttention())
    launches.names.clear()
    with launches:
        got = model.forward(token_ids, NoAttention())
    assert launches.names == [*kernels.split(), "rms_norm"]
    assert (got - want).norm() / want.norm() < (0.15 if quantization else 0.02)


@pytest.mark.parametrize(
    ("family", "quantization", "in_proj", "mlp"),
    [
        ("qwen3_5_text", None, "norm+skinny", "norm+skinny+silu skinny+add"),
        ("qwen3_5_text", "fp8", "rms_norm skinny skinny", "norm+skinny+silu skinny+add"),
        ("qwen3_5_moe_text", None, "norm+skinny", "rms_norm router_logits select_experts fused_moe"),
    ],
)
def test_a_hybrid_has_as_few_kernels_around_its_attention(tmp_path, launches, family, quantization, in_proj, mlp):
    shape = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "head_dim": 16, "initializer_range": 0.05}
    config = read_model_config(save_family(tmp_path, family, intermediate_size=INTERMEDIATE, **shape))
    token_ids, model = torch.arange(4), load(config, "bfloat16", quantization)
    want = load(config, "float32").forward(token_ids, NoAttention())
    launches.names.clear()
    with launches:
        got = model.forward(token_ids, NoAttention())
    rest = f"skinny+add {mlp}"
    assert launches.names == f"{in_proj} {rest} norm+skinny {rest} rms_norm".split()
    assert (got - want).norm() / want.norm() < (0.15 if quantization else 0.02)


class ConstantAttention(NoAttention):
    def __init__(self, config):
        self.config = config

    def __call__(self, layer, qkv, scores=None):
        shape, rows = self.config.at_layer(layer), len(qkv if isinstance(qkv, torch.Tensor) else qkv[0])
        return torch.ones(rows, shape.heads * shape.head_dim, dtype=torch.bfloat16)


GEMMA4_LAYER = "add_norm narrow narrow_split_k add_norm router_logits select_experts narrow+gelu narrow_split_k"


@pytest.mark.parametrize(
    ("family", "shape", "rows", "last_layer"),
    [
        ("gpt_oss", {}, 1, "norm+skinny skinny+add rms_norm router_logits select_experts fused_moe rms_norm"),
        ("gemma4_text", GEMMA4_MOE | {"intermediate_size": INTERMEDIATE}, 24, f"{GEMMA4_LAYER} fused_moe add_norm"),
    ],
)
def test_biases_gelu_and_norms_of_outputs_are_fused_too(tmp_path, launches, family, shape, rows, last_layer):
    config = read_model_config(save_family(tmp_path, family, **shape))
    model = load(config, "bfloat16")
    with launches:
        model.forward(torch.arange(rows), ConstantAttention(config))
    assert launches.names[-len(last_layer.split()) :] == last_layer.split()


def test_a_matmul_of_no_rows_launches_no_kernel_of_ours(launches):
    """A tensor map cannot describe an empty matrix, and transformers' code may give a layer one."""
    weight = torch.ones(INTERMEDIATE, HIDDEN, dtype=torch.bfloat16)
    with launches:
        out = unquantized.matmul_with(weight, weight[:, 0])(weight[:0])
    assert out.shape == (0, INTERMEDIATE)
    assert "skinny" not in launches.names


def test_partial_sums_that_no_norm_has_added_are_never_dropped(config):
    (block,), x = load(config, "float16").blocks, Residual(torch.ones(2, HIDDEN, dtype=torch.float16))
    block.o_proj._shard = SimpleNamespace(size=2, all_reduce=lambda y: y)
    x += block.o_proj(x.tensor)
    with pytest.raises(AssertionError, match="no norm has read"):
        x += x.tensor
