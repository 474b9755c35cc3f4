"""Qwen3.5 and Qwen3-Next in the forms that they are published in. test_families.py has the plain ones."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import FULL, HYBRIDS, LINEAR, QWEN3_5_27B, YARN, save_family, with_long_memory
from tests.fp8_checkpoints import QWEN_UNQUANTIZED, save_fp8
from tests.support import TINY, greedy, random_prompts, token_ids
from tests.text_models import change_json
from tests.workers.layers.test_fp8 import FEW, distances, note_calls
from tests.workers.models.test_families import SMALL, assert_like_transformers
from vattn import LLM, ConfigError
from vattn.kvmem.spec import CacheSpec, StateSpec
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import check_settings_for_model
from vattn.runtime.executors.settings import worker_config
from vattn.workers.spec.cache_spec import cache_specs
from vattn.workers.spec.model_config import read_model_config

MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
# Several blocks of 128 in each direction, and heads and ranks that begin inside one.
BLOCKS = {"hidden_size": 256, "moe_intermediate_size": 192, "shared_expert_intermediate_size": 192}
BLOCKS |= {"initializer_range": 0.05}


def save_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def stack_experts(folder):
    """Rewrites a checkpoint with one tensor for all of a layer's gate and up matrices, and one for its down ones."""
    tensors = load_file(path := f"{folder}/model.safetensors")
    for first in [name for name in tensors if ".experts.0.down_proj." in name]:
        prefix, suffix = first.split(".0.down_proj.weight")  # the suffix is that of the scales, or none
        count = sum(name.startswith(prefix) and name.endswith(f"down_proj.weight{suffix}") for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{n}.{matrix}_proj.weight{suffix}") for n in range(count)])
            for matrix in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj{suffix}": torch.cat([gate, up], 1), f"{prefix}.down_proj{suffix}": down}
    assert any("gate_up_proj" in name for name in tensors)
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize(("model_type", "ranks"), [("qwen3_5", 1), ("qwen3_5_moe", 2)])
def test_a_multimodal_checkpoint_runs_as_its_text_model(tmp_path, model_type, ranks, caplog):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = TINY | HYBRIDS[f"{model_type}_text"] | {"rope_parameters": dict(MROPE)}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 128}
    tied = text.get("tie_word_embeddings", False)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(path := tmp_path / "model.safetensors")
    assert {"model.language_model.layers.0.linear_attn.A_log", "model.visual.pos_embed.weight"} <= set(tensors)
    assert ("model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors) == (model_type == "qwen3_5_moe")
    save_file(tensors | {"mtp.layers.0.input_layernorm.weight": torch.ones(128)}, path, {"format": "pt"})
    workers = {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp" if ranks > 1 else "uni"}
    assert_like_transformers(with_long_memory(str(tmp_path)), **workers)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {"attention_bias": True, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
        ("qwen3_5_text", {"layer_types": [FULL, LINEAR, LINEAR], "linear_conv_kernel_dim": 2}),
        ("qwen3_5_text", {"layer_types": [FULL] * 3}),
        ("qwen3_next", {"shared_expert_intermediate_size": 80, "norm_topk_prob": False}),
    ],
)
def test_their_variants_compute_what_transformers_does(tmp_path, family, changes):
    assert_like_transformers(save_family(tmp_path, family, **changes))


@pytest.mark.parametrize(
    ("family", "form", "ignore", "ranks"),
    [
        ("qwen3_5_moe_text", "qwen", QWEN_UNQUANTIZED, 1),
        ("qwen3_next", "qwen", QWEN_UNQUANTIZED, 2),
        ("qwen3_5_text", "channel", (), 1),
        ("qwen3_5_moe_text", "channel", ("in_proj_z", "shared_expert.up_proj"), 1),
    ],
)
def test_fp8_gives_the_same_as_its_dequantised_weights(tmp_path, family, form, ignore, ranks, monkeypatch):
    folders = save_fp8(save_family(tmp_path / "model", family, **BLOCKS), form, ignore)
    calls = note_calls(monkeypatch, "matmul", "fused_moe")
    workers = {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp" if ranks > 1 else "uni"}
    assert distances(*folders, **FEW | workers).max() < 1e-4
    if ranks == 1:  # an unquantised shared expert does not make the others so
        assert set(calls) == {"matmul", *["fused_moe"] * ("moe" in family)}


def test_stacked_experts_in_fp8_give_the_same_dequantised_or_kept(tmp_path):
    shape = BLOCKS | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    folder, wide = save_fp8(save_family(tmp_path / "model", "qwen3_5_moe_text", **shape), "qwen", QWEN_UNQUANTIZED)
    stack_experts(folder)
    assert distances(folder, wide).max() < 1e-4
    assert distances(folder, wide, **FEW).max() < 1e-4
    change_json(Path(folder) / "config.json", moe_intermediate_size=64)
    with pytest.raises(ConfigError, match=r"gate_up_proj has the shape \[6, 256, 256\], .* implies \[6, 128, 256\]"):
        LLM(folder, **SMALL)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_dummy_weights_give_finite_outputs_and_the_same_after_sleep(tmp_path, quantization):
    folder = save_config(tmp_path, TINY | HYBRIDS["qwen3_next"] | {"model_type": "qwen3_next"})
    with LLM(folder, load_format="dummy", dtype="bfloat16", quantization=quantization, **SMALL) as llm:
        before = llm.generate(random_prompts([70]), greedy(8))
        llm.sleep()
        llm.wake_up()
        assert token_ids(llm.generate(random_prompts([70]), greedy(8))) == token_ids(before)
    assert before[0].outputs[0].finish_reason == "length"


def test_the_published_config_gives_the_caches_sizes_and_the_end_of_text(tmp_path):
    config = EngineConfig.of(save_config(tmp_path, QWEN3_5_27B), device="cpu", dtype="bfloat16", kv_cache_dtype="fp8")
    model = config.read_model()
    assert (model.dtype, model.eos_token_ids, model.max_positions) == ("bfloat16", {248044}, 262144)
    state = StateSpec(((3, 5120), (24, 128, 128)), (2, 4))
    assert cache_specs(worker_config(config, model, "cpu"), 2) == (state, state, state, CacheSpec(2, 256, 1)) * 16
    with pytest.raises(ConfigError, match=r"4 KV heads and 16 linear key heads. The sizes that do are 1, 2, 4, 8\.$"):
        check_settings_for_model(EngineConfig.of(config.model, tensor_parallel_size=12), model)


def test_a_cache_that_is_too_small_for_a_state_says_so(tmp_path):
    folder = save_config(tmp_path, TINY | HYBRIDS["qwen3_5_text"] | {"model_type": "qwen3_5_text"})
    with pytest.raises(ConfigError, match=r"2 tokens needs 128 KiB, of which 64 KiB is its recurrent state, but"):
        LLM(folder, load_format="dummy", device="cpu", kv_cache_memory="64KiB", page_size="64KiB")


@pytest.mark.parametrize("architectures", [["Qwen3_5ForCausalLM"], None])
def test_nested_settings_are_read_whichever_class_the_config_names(tmp_path, architectures):
    model = read_model_config(save_config(tmp_path, QWEN3_5_27B | {"architectures": architectures}))
    assert (model.layers, model.delta.value_heads) == (64, 48)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": [LINEAR] * 3}, "only layers of type linear_attention; .* at least one of type full_attention"),
        ({"layer_types": [LINEAR, FULL, "sliding_attention"], "sliding_window": 8}, "type sliding_attention, not"),
        ({"linear_num_value_heads": 5}, "5 linear value heads, which its 2 linear key heads do not divide"),
        ({"linear_num_key_heads": 0}, "no positive linear_num_key_heads"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim of 1"),
        ({"shared_expert_intermediate_size": 0}, "no positive shared_expert_intermediate_size"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({"partial_rotary_factor": 0.1}, "partial_rotary_factor of 0.1"),
    ],
)
def test_what_the_family_cannot_do_is_refused(tmp_path, changes, cause):
    config = TINY | HYBRIDS["qwen3_5_moe_text"] | {"model_type": "qwen3_5_moe_text"} | changes
    with pytest.raises(ConfigError, match=cause):
        read_model_config(save_config(tmp_path, config))
