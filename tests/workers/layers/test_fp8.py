"""FP8 weights and the FP8 cache on a CPU, against transformers on the dequantised weights."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import save_family
from tests.fp8_checkpoints import compressed, save_fp8
from tests.support import assert_greedy, greedy, random_prompts, reference_logprobs, token_ids
from tests.text_models import change_json
from vattn import LLM, ConfigError
from vattn.workers.attention import dequantizing
from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.checkpoint.reader import open_checkpoint
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.kernels import fp8_reference
from vattn.workers.layers.quant.fp8 import Fp8Method
from vattn.workers.spec.model_config import read_model_config

SMALL = {"device": "cpu", "page_size": 4096, "max_num_batched_tokens": 64}
FEW = {"quantization": "fp8", "max_num_batched_tokens": 16}  # so no activation is quantised
SEVERAL_BLOCKS = {"hidden_size": 256, "intermediate_size": 320, "initializer_range": 0.05}
CALM = {"initializer_range": 0.05}


def distances(folder, wide, **settings):
    """How far each prompt token's log-probability is from that of transformers on the model `wide`."""
    with LLM(folder, **SMALL | settings) as llm:
        (result,) = llm.generate(random_prompts([90]), greedy(1, prompt_logprobs=0))
    prompt = result.prompt_token_ids
    ours = [entry[token].logprob for token, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
    return (torch.tensor(ours) - reference_logprobs(wide, prompt)[range(len(ours)), prompt[1:]]).abs()


def note_calls(monkeypatch, *names):
    calls = []
    for name in names:
        kernel = getattr(fp8_reference, name)
        monkeypatch.setattr(fp8_reference, name, lambda *a, f=kernel, n=name, **k: calls.append(n) or f(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("family", "form", "ignore"),
    [
        ("llama", "tensor", ("lm_head", "0.self_attn.k_proj", "1.mlp.down_proj")),
        ("qwen2", "channel", ()),
        ("gemma3_text", "block", ()),
        ("mixtral", "fp8", ("lm_head", "0.block_sparse_moe.experts.1.w1")),
        ("qwen3_moe", "qwen", ("lm_head",)),
    ],
)
def test_a_published_format_gives_the_same_dequantised_or_kept(tmp_path, family, form, ignore, caplog, monkeypatch):
    folders = save_fp8(save_family(tmp_path / "model", family, **SEVERAL_BLOCKS), form, ignore)
    calls = note_calls(monkeypatch, "matmul", "fused_moe")
    assert distances(*folders).max() < 1e-4
    assert "are dequantised to float32, since cpu has no FP8" in caplog.text
    assert not calls
    assert distances(*folders, **FEW).max() < 1e-4
    assert set(calls) == {"matmul", *["fused_moe"] * (family in ("mixtral", "qwen3_moe"))}


def test_two_ranks_cut_through_blocks(tmp_path):
    folder = save_family(tmp_path / "model", "qwen3_moe", **SEVERAL_BLOCKS, moe_intermediate_size=192)
    ranks = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    assert distances(*save_fp8(folder, "qwen"), **FEW, **ranks).max() < 1e-4


@pytest.mark.parametrize(("part", "group"), [(range(128, 320), 128), (range(160, 320), 32), (range(80, 160), None)])
def test_a_part_that_begins_inside_a_block_gets_smaller_groups_or_is_dequantised(tmp_path, part, group):
    folder, wide = save_fp8(save_family(tmp_path / "model", "llama", **SEVERAL_BLOCKS), "qwen")
    name = "model.layers.0.mlp.down_proj.weight"
    want = load_file(f"{wide}/model.safetensors")[name][:, part]
    config, parameter = read_model_config(folder), Parameter([Source(name, (256, 320), part, dim=1)])
    with open_checkpoint(config) as checkpoint:
        weights = Weights(checkpoint, torch.bfloat16, None)
        method = Fp8Method(weights, config.quantization, keeps_fp8=True)
        plain = method.declare_tensor(replace(parameter, dtype=torch.float32))
        weight = method.declare_matmul(parameter, None)._weight
        weights.load({})
    assert torch.equal(plain, want)
    if group:
        assert weight.group_size == group
        assert torch.equal(weight.dequantize(), want)
    else:
        assert torch.equal(weight, want.bfloat16())


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_quantising_at_load_stays_near_and_the_norms_quantise_their_output(tmp_path, family, monkeypatch):
    folder = save_family(tmp_path / "model", family, **CALM)
    rounding = distances(save_fp8(folder, "channel")[1], folder).mean()  # of the weights alone
    calls = note_calls(monkeypatch, "rms_norm_quantize", "gated_matmul_quantize")
    assert rounding / 2 < distances(folder, folder, quantization="fp8").mean() < 2 * rounding
    assert set(calls) == {"rms_norm_quantize", *["gated_matmul_quantize"] * (family != "gemma3_text")}


def test_quantised_activations_never_reach_an_ignored_layer(tmp_path):
    ignore = ("lm_head", "0.self_attn.v_proj", "0.mlp.down_proj", "1.mlp.up_proj")
    folders = save_fp8(save_family(tmp_path / "model", "llama", **CALM), "channel", ignore)
    rounding = distances(folders[1], str(tmp_path / "model")).mean()
    assert rounding / 2 < distances(*folders, quantization="fp8").mean() < 2 * rounding


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "to e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"in blocks of \[128\]"),
        (compressed("channel", type="int"), "to int8 by channel"),
        (compressed("tensor_group", num_bits=4), "to float4"),
        (compressed("group"), "to float8 by group"),
        (compressed("tensor", symmetric=False), "with zero points"),
        (compressed("tensor") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "packed sparsity"),
        (compressed("tensor") | {"config_groups": ["x"]}, "unknown form"),
        ("fp8", "unknown form"),
    ],
)
def test_other_quantisation_is_refused_with_what_can_run(tmp_path, tiny, config, cause):
    (tmp_path / "config.json").write_text((Path(tiny) / "config.json").read_text())
    change_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(ConfigError, match=f"{cause}.*vattn runs bfloat16.*fp8, compressed-tensors"):
        LLM(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("scales", "cause"),
    [(None, "neither"), (torch.ones(3, 1), r"the shape \[3, 1\]"), (torch.tensor(torch.nan), "not negative")],
)
def test_broken_scales_are_refused(tmp_path, scales, cause):
    folder, _ = save_fp8(save_family(tmp_path / "model", "llama"), "channel")
    name, tensors = "model.layers.1.mlp.up_proj.weight_scale", load_file(f"{folder}/model.safetensors")
    tensors = {key: value.clone() for key, value in (tensors | {name: scales}).items() if value is not None}
    save_file(tensors, f"{folder}/model.safetensors")
    with pytest.raises(ConfigError, match=cause):
        LLM(folder, device="cpu")


def test_dummy_weights_in_blocks_come_back_after_sleep(tmp_path):
    folder, _ = save_fp8(save_family(tmp_path / "model", "mixtral"), "qwen")
    with LLM(folder, load_format="dummy", quantization="fp8", **SMALL) as llm:
        before = token_ids(llm.generate(random_prompts([30]), greedy(4)))
        llm.sleep()
        llm.wake_up()
        assert token_ids(llm.generate(random_prompts([30]), greedy(4))) == before


def rounding_cache(monkeypatch, k_scale=1, v_scale=1):
    """Has transformers round its K and V as the cache does."""
    from transformers import DynamicCache

    def update(self, keys, values, *more, update=DynamicCache.update, **options):
        pairs = ((keys, k_scale), (values, v_scale))
        rounded = [(x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs]
        return update(self, *rounded, *more, **options)

    monkeypatch.setattr(DynamicCache, "update", update)


@pytest.mark.parametrize(
    ("family", "names", "settings"),
    [
        ("qwen2", ("k_scale", "v_scale"), FEW),
        ("gemma3_text", ("k_proj.output_scale", "v_proj.output_scale"), {"kv_layout": "per-layer"}),
        ("qwen3_5_text", ("k_scale", "v_scale"), {}),
    ],
)
def test_the_cache_rounds_and_saturates_by_the_checkpoints_scales(tmp_path, family, names, settings, monkeypatch):
    """A last bit of difference now and then rounds a number the other way, so most tokens must agree, not all."""
    pairs = list(zip(names, (0.003, 0.0015), strict=True))
    scales = {f"model.layers.{n}.self_attn.{name}": torch.tensor([scale]) for n in range(3) for name, scale in pairs}
    folders = save_fp8(save_family(tmp_path / "model", family, **CALM), "channel", more=scales)
    assert distances(*folders, **settings).max() < 1e-4  # a wide cache has no use for them
    rounding_cache(monkeypatch, 2**-8, 2**-9)
    assert distances(*folders, kv_cache_dtype="fp8", **settings).median() < 1e-4


def test_requests_share_the_scratch_the_prefix_cache_and_host_memory(tiny, monkeypatch):
    monkeypatch.setattr(dequantizing, "SMALLEST_SCRATCH", 0)
    rounding_cache(monkeypatch)
    widened = note_calls(monkeypatch, "dequantize_cache")
    limits = {"max_model_len": 200, "kv_cache_memory": 400 * 128, "kv_offloading_size": "64MiB"}  # 128 bytes a token
    first, *others = random_prompts([150, 3, 70, 40, 180, 190])
    with LLM(tiny, kv_cache_dtype="fp8", **SMALL | limits) as llm:
        results = llm.generate([first, *others[:3]], greedy(6))
        assert len(widened) > 2 * (5 + 6)  # layers times steps: some took several passes
        results += llm.generate([*first[:100], 1, 2], greedy(6))
        results += llm.generate(others[3:], greedy(6))
        results += llm.generate(first, greedy(6))
    assert results[4].num_cached_tokens == 100
    assert results[-1].num_cached_tokens > 100
    for result in results:
        assert_greedy(tiny, result)
