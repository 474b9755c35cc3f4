"""What is read from a model's folder, and how a broken one is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import save_random_llama
from tests.text_models import change_json
from vattn import LLM, ConfigError
from vattn.workers.spec.files import INDEX, SINGLE, read_json, weight_files
from vattn.workers.spec.model_config import read_model_config

NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refused(folder, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(folder, device="cpu")


def rope(kind, **numbers):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **numbers}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM; vattn runs LlamaForCausalLM"),
        ({"architectures": 5}, "architecture 5"),
        ({"architectures": None, "model_type": "bloom"}, "architecture bloom"),
        ({"architectures": None, "model_type": None}, "neither architectures nor a model_type"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "no positive layers"),
        ({"num_attention_heads": 0}, "not a valid Llama config"),
        ({"num_key_value_heads": 3}, "3 KV heads do not divide"),
        ({"head_dim": 15}, "head_dim"),
        ({"head_dim": 0}, "head_dim"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rms_norm_eps": {"__float__": "Infinity"}}, "rms_norm_eps of inf, which must be a positive, finite"),
        ({"max_position_embeddings": float("inf")}, "max_position_embeddings.*inf"),
        (rope("default", rope_theta={"__float__": "NaN"}), "finite number for RoPE's rope_theta"),
        ({"vocab_size": 10**12}, r"embed_tokens.weight has the shape \[256, 128\]"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"eos_token_id": "2"}, "eos_token_id"),
        (rope("dynamic", factor=2.0), "RoPE of type 'dynamic'"),
        (rope("yarn", factor=2.0, attention_factor=-1.0), "attention_factor"),
        (rope("default", rope_theta=0), "rope_theta"),
        (rope("default", rope_theta="1e4"), "rope_theta"),
        (rope("default", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (rope("linear"), "factor"),
        (rope("linear", factor=0), "factor"),
        (rope("llama3", factor=8.0, low_freq_factor=4.0, high_freq_factor=1.0), "high_freq_factor"),
        ({"intermediate_size": 100}, r"gate_proj.weight has the shape \[200, 128\], but config.json implies \[100"),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
    ],
)
def test_a_config_that_cannot_work_is_refused_with_its_cause(folder, changes, cause):
    change_json(folder / "config.json", **changes)
    refused(folder, cause)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(("data", "cause"), [(b"{", "not valid JSON"), (b"[]", "JSON object"), (b'{"\xe9', "UTF-8")])
def test_a_broken_json_file_is_named(folder, name, data, cause):
    (folder / name).write_bytes(data)
    refused(folder, f"/{name} .*{cause}")


def test_a_path_that_is_no_model_is_refused(folder):
    refused(folder / "config.json", "is a file; give the folder")
    refused(folder / "missing", "There is no folder")
    refused(folder / ("long" * 100), "There is no folder")
    refused(folder.parent, r"Cannot read .*config\.json")


def test_eos_ids_come_from_both_files_if_they_are_in_the_vocabulary(folder):
    change_json(folder / "config.json", eos_token_id=7)
    change_json(folder / "generation_config.json", eos_token_id=[8, 9, -1, 256])
    assert read_model_config(str(folder)).eos_token_ids == {7, 8, 9}
    change_json(folder / "generation_config.json", eos_token_id="8")
    refused(folder, r"eos_token_id in .*generation_config\.json must be a token id")


def test_linear_rope_stretches_the_context(folder):
    change_json(folder / "config.json", **rope("linear", factor=4.0))
    assert read_model_config(str(folder)).max_positions == 4 * 512


@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}])
def test_infinity_is_read_in_both_spellings(folder, infinity):
    want = read_model_config(str(folder))
    change_json(folder / "config.json", initializer_range=0.02, clip=infinity, unused=float("nan"))
    change_json(folder / "generation_config.json", max_time=infinity)
    assert read_model_config(str(folder)) == want
    assert read_json(folder / "config.json")["clip"] == float("inf")
    # This hybrid's own config has an infinity, which must not hide the true reason why it cannot run.
    (folder / "config.json").write_text(
        json.dumps({"model_type": "granitemoehybrid", "time_step_limit": [0.0, infinity]})
    )
    refused(folder, "has layers of type")


def test_missing_weights_are_refused(folder):
    (folder / SINGLE).rename(folder / "pytorch_model.bin")
    refused(folder, "no weights.*--load-format dummy")


def test_truncated_weights_are_refused(folder):
    (folder / SINGLE).write_bytes((folder / SINGLE).read_bytes()[:-100])
    refused(folder, "model.safetensors .*downloaded whole")


def test_integer_weights_are_refused(tiny, folder):
    save_file(load_file(f"{tiny}/{SINGLE}") | {NORM: torch.ones(128, dtype=torch.int8)}, folder / SINGLE)
    refused(folder, f"{NORM} is stored as I8")


def test_a_missing_shard_or_a_broken_index_is_named(tmp_path):
    save_random_llama(tmp_path, max_shard_size="200KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    refused(tmp_path, f"lacks weights that its index names: {shard.name}")
    change_json(tmp_path / INDEX, weight_map=[1])
    refused(tmp_path, "needs a weight_map")


def test_a_single_file_goes_before_the_shards_of_an_earlier_save(tiny, tmp_path):
    save_random_llama(tmp_path, max_shard_size="200KB")
    shutil.copy(f"{tiny}/{SINGLE}", tmp_path)
    assert weight_files(str(tmp_path), None) == [tmp_path / SINGLE]
