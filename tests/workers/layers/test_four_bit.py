"""4-bit checkpoints on a CPU, against their dequantised twins. Plain torch stands in for the packed kernels."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks.four_bit import FORMS, compressed_config, save_four_bit
from tests.families import save_family
from tests.fp8_checkpoints import quantise
from tests.support import greedy, random_prompts, token_ids
from tests.text_models import change_json
from tests.workers.layers.test_fp8 import SMALL, distances
from vattn import LLM, ConfigError
from vattn.workers.checkpoint.parameter import Parameter, Source, Stacked
from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.checkpoint.weights import DUMMY_STD, Weights
from vattn.workers.kernels.packed import reference
from vattn.workers.layers.quant.four_bit import method
from vattn.workers.spec.quantization import read_quantization, with_quantization_file

SAMPLES = Path(__file__).with_name("four_bit_samples") / "samples.safetensors"
SHAPE = {"intermediate_size": 192, "initializer_range": 0.05}


def save(tmp_path, family, form, ignore=("lm_head",), **shape):
    """The folders of a 4-bit checkpoint and of its twin."""
    folders = tmp_path / form, tmp_path / "twin"
    save_four_bit(Path(save_family(tmp_path / "model", family, **SHAPE | shape)), form, *folders, ignore)
    return [str(folder) for folder in folders]


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(path := f"{folder}/model.safetensors") | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})


def keep_packed(monkeypatch):
    """Has the CPU keep the weights packed. Returns a set that gets the names of the kernels that are called."""
    calls = set()
    monkeypatch.setattr(method, "packed_kernels", lambda *_: reference)
    for name in "matmul", "fused_moe":
        kernel = getattr(reference, name)
        monkeypatch.setattr(reference, name, lambda *a, f=kernel, n=name, **k: calls.add(n) or f(*a, **k))
    return calls


def widened_and_packed(file, config, sources):
    """A parameter's weights as a CPU loads them, and its `PackedWeight`."""
    weights = Weights(Checkpoint([safe_open(file, "pt")]), torch.float32, None)
    loader = method.FourBitMethod(weights, read_quantization("model", {"quantization_config": config}), reference)
    wide, matmul = loader.declare_tensor(Parameter(sources)), loader.declare_matmul(Parameter(sources), None)
    weights.load({})
    return wide, matmul._weight


@pytest.mark.parametrize("sample", sorted(safe_open(SAMPLES, "pt").metadata()))
@settings(max_examples=6)
@given(dim=st.integers(0, 1), ends=st.sets(st.integers(0, 32), min_size=2, max_size=2))
def test_any_ranks_part_is_what_the_formats_own_library_says(sample, dim, ends):
    want, config = load_file(SAMPLES)[f"{sample}.dequantized"].float(), safe_open(SAMPLES, "pt").metadata()[sample]
    for part in range(want.shape[dim]), range(*(end * want.shape[dim] // 32 for end in sorted(ends))):
        source = Source(f"{sample}.weight", tuple(want.shape), part, dim)
        wide, packed = widened_and_packed(SAMPLES, json.loads(config), [source])
        for got in wide, packed.dequantize():
            torch.testing.assert_close(got, want.narrow(dim, part.start, len(part)), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("part", "dim"), [(range(8, 16), 0), (range(48, 96), 1), (range(3, 9), 1)])
def test_gpt_oss_stores_all_experts_in_one_tensor(tmp_path, part, dim):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (3, 24, 3, 16)).byte(), torch.randint(115, 130, (3, 24, 3)).byte()
    save_file({"experts.proj_blocks": blocks, "experts.proj_scales": scales}, file := tmp_path / "model.safetensors")
    want = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[1].T.index_select(dim, torch.tensor(part))
    source = Source("experts.proj", (24, 96), part, dim, stacked=Stacked(1, 3))
    wide, packed = widened_and_packed(file, {"quant_method": "mxfp4"}, [source])
    assert torch.equal(wide, want)
    assert torch.equal(packed.dequantize(), want)


@pytest.mark.parametrize(
    ("family", "form", "ignore"),
    [
        ("llama", "w4a16", ("0.self_attn.k_proj", "1.mlp.down_proj")),  # and the head is quantised
        ("qwen2", "awq", ("lm_head",)),
        ("qwen3_moe", "gptq", ("lm_head",)),
        ("mixtral", "mxfp4", ("lm_head", "0.block_sparse_moe.experts.1.w1")),
        ("gemma3_text", "nvfp4", ()),
        ("qwen3_next", "modelopt", ("lm_head", "2.mlp.shared_expert.up_proj")),
    ],
)
def test_a_model_equals_its_twin_widened_or_packed(tmp_path, family, form, ignore, caplog, monkeypatch):
    folders = save(tmp_path, family, form, ignore)
    assert distances(*folders).max() < 1e-4
    assert "are widened to float32, since only a GPU has kernels for them" in caplog.text
    calls = keep_packed(monkeypatch)
    assert distances(*folders).max() < 1e-4
    assert calls == {"matmul", *["fused_moe"] * (family in ("qwen3_moe", "mixtral", "qwen3_next"))}
    assert "does not use" not in caplog.text
    assert caplog.text.count("shares a matmul with one that is not in 4 bits") == any("." in each for each in ignore)


def test_two_ranks_cut_through_groups_in_activation_order(tmp_path):
    folders = save(tmp_path, "qwen3_moe", "gptq", moe_intermediate_size=160)
    assert distances(*folders, tensor_parallel_size=2, distributed_executor_backend="mp").max() < 1e-4


def test_matrices_in_different_orders_cannot_share_a_matmul_and_are_widened():
    sources = [Source(f"{name}.weight", (32, 96), range(32)) for name in ("gptq", "gptq_again")]
    tensors = load_file(SAMPLES)
    assert not torch.equal(tensors["gptq.g_idx"], tensors["gptq_again.g_idx"])
    wide, kept = widened_and_packed(SAMPLES, {"quant_method": "gptq", "group_size": 32}, sources)
    assert torch.equal(kept.to_dense(), wide)


def test_modelopt_mixes_fp8_and_nvfp4_and_may_say_so_only_in_its_own_file(tmp_path, monkeypatch):
    folder, twin = save(tmp_path, "llama", "modelopt", ("lm_head", "o_proj"))
    names = [f"model.layers.{layer}.self_attn.o_proj" for layer in range(2)]
    for name in names:
        weight = load_file(f"{folder}/model.safetensors")[f"{name}.weight"]
        values, scale, wide = quantise(weight, weight.shape)
        change_tensors(folder, {f"{name}.weight": values, f"{name}.weight_scale": scale.float().view(())})
        change_tensors(twin, {f"{name}.weight": wide})
    layers = {name: {"quant_algo": "FP8"} for name in names} | {"*_proj": {"quant_algo": "NVFP4"}}
    described = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    Path(folder, "hf_quant_config.json").write_text(json.dumps(described))
    change_json(Path(folder, "config.json"), quantization_config=None)
    keep_packed(monkeypatch)
    assert distances(folder, twin, quantization="modelopt_fp4").max() < 1e-4


def test_a_caches_scales_reach_packed_weights(tmp_path, monkeypatch):
    folder, twin = save(tmp_path, "llama", "w4a16")
    scales = {f"model.layers.0.self_attn.{name}": torch.tensor(0.001) for name in ("k_scale", "v_scale")}
    keep_packed(monkeypatch)
    change_tensors(folder, scales)
    ours = distances(folder, twin, kv_cache_dtype="fp8")  # large, since such small scales saturate the cache
    change_tensors(tmp_path / "twin", scales)
    assert (ours - distances(twin, twin, kv_cache_dtype="fp8")).abs().median() < 1e-4 < ours.median()


@pytest.mark.parametrize("form", ["awq", "mxfp4", "nvfp4"])
def test_dummy_weights_have_a_trained_models_size(form):
    weights = Weights(None, torch.float32, None)
    loader = method.FourBitMethod(
        weights, read_quantization("", {"quantization_config": FORMS[form].config}), reference
    )
    matmul = loader.declare_matmul(Parameter([Source("model.layers.0.up.weight", (256, 256), range(256))]), None)
    weights.load({})
    assert matmul._weight.dequantize().std() == pytest.approx(DUMMY_STD, rel=0.02)
    assert matmul._weight.dequantize().mean().abs() < DUMMY_STD / 50


def test_packed_weights_come_back_after_sleep(tmp_path, monkeypatch):
    keep_packed(monkeypatch)
    with LLM(save(tmp_path, "llama", "gptq")[0], **SMALL) as llm:
        before = token_ids(llm.generate(random_prompts([30]), greedy(4)))
        llm.sleep()
        llm.wake_up()
        assert token_ids(llm.generate(random_prompts([30]), greedy(4))) == before


W4A16, NVFP4 = FORMS["w4a16"].config, FORMS["nvfp4"].config
FP8_GROUP = {"targets": ["re:.*self_attn"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
ONLY_EXPERTS = {
    "experts": NVFP4["config_groups"]["group_0"] | {"targets": [r"re:.*experts\.\d+\.(gate|up|down)_proj$"]}
}
MODELOPT_LAYERS = {
    "model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
    **{f"model.layers.1.mlp.experts.{n}.gate_proj": {"quant_algo": "NVFP4"} for n in range(4)},
}


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        (W4A16 | {"ignore": ["model.language_model.layers.1.self_attn.q_proj", "re:.*shared"]}, [0, 4.5, 0]),
        (NVFP4 | {"config_groups": NVFP4["config_groups"] | {"fp8": FP8_GROUP}}, [8, 4.5, 4.5]),
        (NVFP4 | {"config_groups": ONLY_EXPERTS | {"fp8": FP8_GROUP}}, [8, 4.5, 0]),
        ({"quant_method": "awq", "modules_to_not_convert": ["shared_expert", "gate"]}, [4.25, 4.25, 0]),
        ({"quant_method": "gptq", "group_size": 32, "dynamic": {"-:.*attn": {}}}, [0, 5, 5]),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, [0, 4.25, 4.25]),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}, [0, 4.5, 4.5]),
        (
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MODELOPT_LAYERS},
            [8, 4.5, 0],
        ),
    ],
)
def test_the_config_alone_says_what_each_matrix_takes(config, bits):
    stored = read_quantization("model", {"quantization_config": config})
    names = "self_attn.q_proj.weight", "mlp.experts.gate_up_proj", "mlp.shared_expert.up_proj.weight"
    assert [stored.bits_in_memory(f"model.layers.1.{name}") for name in names] == bits


@pytest.mark.parametrize(
    ("config", "file", "want"),
    [
        ({"quantization_config": {"quant_method": "AWQ"}}, None, ("awq", 128)),
        ({"quantization_config": {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}}, None, ("nvfp4", 16)),
        ({"quantization_config": {"quant_algo": "FP8"}}, None, ("fp8", 0)),
        ({"text_config": {"quantization_config": W4A16}}, None, ("w4a16", 64)),
        ({"bits": 4, "group_size": -1, "desc_act": True}, "quantize_config.json", ("gptq", 0)),
        ({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "quant_config.json", ("awq", 64)),
    ],
)
def test_the_settings_are_found_wherever_a_quantiser_put_them(tmp_path, config, file, want):
    if file:
        (tmp_path / file).write_text(json.dumps(config), "utf-8-sig")
    stored = read_quantization("model", with_quantization_file(tmp_path, {} if file else config))
    assert (stored.format, stored.group_size) == want


def with_config(tmp_path, tiny, config):
    (tmp_path / "config.json").write_text(Path(tiny, "config.json").read_text())
    change_json(tmp_path / "config.json", quantization_config=config)
    return str(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 8}, "with GPTQ to 8 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 3}}}, "with GPTQ to 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "in the layout marlin"),
        ({"quant_method": "gptq", "group_size": 24}, "in groups of 24"),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, "unknown form"),
        ({"quant_method": "awq", "version": "GEMV"}, "in the layout gemv"),
        ({"quant_method": "awq", "zero_point": False}, "without zero points"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "with ModelOpt's W4A8_AWQ"),
        (compressed_config("int", "group", "marlin-24", 128), "in the format marlin-24"),
        (compressed_config("float", "group", "pack-quantized", 64), "to float4 by group of 64"),
        (W4A16 | {"config_groups": W4A16["config_groups"] | ONLY_EXPERTS}, "to both w4a16 and nvfp4"),
    ],
)
def test_a_scheme_that_we_lack_is_refused_by_name(tmp_path, tiny, config, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*vattn runs .*W4A16, AWQ, GPTQ, MXFP4 or NVFP4"):
        LLM(with_config(tmp_path, tiny, config), device="cpu")


def test_the_flag_must_agree_with_the_checkpoint(tmp_path, tiny):
    folder = with_config(tmp_path, tiny, FORMS["awq"].config)
    LLM(folder, quantization="awq_marlin", load_format="dummy", **SMALL).close()
    for flag in "gptq", "fp8":
        with pytest.raises(ConfigError, match=f"--quantization is {flag}, but .* is quantised with awq"):
            LLM(folder, quantization=flag, **SMALL)
    with pytest.raises(ConfigError, match=r"--quantization is awq, but .* is not quantised"):
        LLM(tiny, quantization="awq", **SMALL)


@pytest.mark.parametrize(
    ("form", "tensor", "value", "cause"),
    [
        ("awq", "qzeros", None, "lacks the weight .*up_proj.qzeros"),
        (
            "awq",
            "qweight",
            torch.zeros(16, 200).int(),
            r"has the shape \[16, 200\], but config.json implies \[128, 25\]",
        ),
        ("gptq", "g_idx", torch.full((128,), 2).int(), "names groups that are not among its 2"),
        ("w4a16", "weight_packed", torch.zeros(200, 16), "is stored as F32, but config.json implies I32"),
        ("w4a16", "weight_scale", torch.ones(200, 3), "3 groups of scales, which do not suit its 128 inputs"),
        ("w4a16", "weight_scale", torch.full((200, 2), torch.nan), "not all valid, finite numbers"),
        ("mxfp4", "weight_scale", torch.full((200, 4), 255).byte(), "not all valid, finite numbers"),
        ("nvfp4", "weight_global_scale", torch.zeros(1), "must be one positive, finite number"),
    ],
)
def test_a_broken_tensor_is_refused(tmp_path, tiny, form, tensor, value, cause):
    save_four_bit(Path(tiny), form, tmp_path)
    change_tensors(tmp_path, {f"model.layers.0.mlp.up_proj.{tensor}": value})
    with pytest.raises(ConfigError, match=cause):
        LLM(tmp_path, **SMALL)
