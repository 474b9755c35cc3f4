"""Checkpoints whose tensors are not quite those that their config implies."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import save_family
from tests.fp8_checkpoints import save_fp8
from tests.support import TINY, assert_greedy, greedy, random_prompts, reference, token_ids
from tests.text_models import change_json
from vattn import LLM, ConfigError
from vattn.workers.checkpoint.reader import standard_name
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.quant.unquantized import QuantMethod
from vattn.workers.layers.vocabulary import Vocabulary
from vattn.workers.models.gemma3 import Gemma3
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import read_model_config

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
A_FAMILY_AND_THE_GENERAL_PATH = pytest.mark.parametrize("model_type", ["llama", "olmo2"])


def change_tensors(folder, change):
    path = f"{folder}/model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path, {"format": "pt"})


def generate(folder, **settings):
    with LLM(folder, device="cpu", page_size=4096, **settings) as llm:
        return llm.generate(random_prompts([20]), greedy(8))


@pytest.fixture
def warnings(caplog):
    def logged():
        ours = [each for each in caplog.records if each.name.startswith("vattn.workers")]
        return " ".join(each.getMessage() for each in ours if each.levelno >= logging.WARNING)

    return logged


@A_FAMILY_AND_THE_GENERAL_PATH
def test_a_stored_head_that_differs_is_used_although_the_config_ties_it(tmp_path, model_type, warnings):
    folder = save_family(tmp_path, model_type)
    untied = token_ids(generate(folder))
    change_json(tmp_path / "config.json", tie_word_embeddings=True)
    (result,) = results = generate(folder)
    assert token_ids(results) == untied
    assert_greedy(folder, result)
    assert "differs from its embedding" in warnings()


@pytest.mark.parametrize("names", [[EMBEDDING, HEAD], [HEAD]])
def test_a_tied_tensor_is_held_once_under_whichever_names_it_is_stored(tmp_path, names, warnings, monkeypatch):
    folder = save_family(tmp_path, "llama", tie_word_embeddings=True)
    want, heads, logits = token_ids(generate(folder)), [], Vocabulary.logits
    change_tensors(folder, lambda tensors: dict.fromkeys(names, tensors.pop(EMBEDDING)) | tensors)
    monkeypatch.setattr(
        Vocabulary, "logits", lambda self, x: heads.append(self._head._weight is self.embedding) or logits(self, x)
    )
    assert token_ids(generate(folder)) == want
    assert set(heads) == {True}
    assert not warnings()


@A_FAMILY_AND_THE_GENERAL_PATH
def test_unused_tensors_are_reported_unless_they_are_known_to_be_harmless(tmp_path, model_type, warnings):
    folder, layer = save_family(tmp_path, model_type), "model.layers.0.self_attn"
    harmless = [f"{layer}.rotary_emb.inv_freq", f"{layer}.k_scale", f"{layer}.q_proj.input_scale", "vision_tower.x"]
    change_tensors(folder, lambda tensors: tensors | dict.fromkeys(harmless, torch.ones(1)))
    generate(folder)
    assert not warnings()
    unused = [f"{layer}.q_proj.bias", f"{layer}.q_proj.weight_scale", "score.weight"]
    change_tensors(folder, lambda tensors: tensors | dict.fromkeys(unused, torch.ones(128)))
    assert_greedy(folder, generate(folder)[0])
    assert f"does not use: {', '.join(unused)}. They are ignored" in warnings()


def test_layers_beyond_the_configs_are_reported(tmp_path, warnings):
    save_family(tmp_path, "llama")
    change_json(tmp_path / "config.json", num_hidden_layers=1)
    generate(tmp_path)
    assert "does not use: model.layers.1.input_layernorm.weight, " in warnings()
    assert " and 4 more." in warnings()


def test_a_tensor_that_is_stored_twice_is_reported(tmp_path, warnings):
    folder = save_family(tmp_path, "llama")
    want = token_ids(generate(folder))
    change_tensors(folder, lambda tensors: tensors | {"norm.weight": torch.zeros(128)})
    assert token_ids(generate(folder)) == want
    assert "does not use: norm.weight." in warnings()


@pytest.mark.parametrize("settings", [{}, {"quantization": "fp8"}])
def test_an_fp8_checkpoints_scales_count_as_used(tmp_path, settings, warnings):
    generate(save_fp8(save_family(tmp_path / "model", "mixtral"), "tensor")[0], **settings)
    assert "FP8" in warnings()
    assert "does not use" not in warnings()


def test_fp8_tensors_that_the_config_does_not_mention_are_dequantised(tmp_path):
    folder, dequantised = save_fp8(save_family(tmp_path / "model", "llama"), "channel")
    change_json(tmp_path / "model-channel" / "config.json", quantization_config=None)
    assert_greedy(dequantised, generate(folder)[0])


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_moe", "olmo2"])
def test_a_base_model_saved_without_the_prefix_runs_if_it_is_tied(tmp_path, model_type, warnings):
    folder, base = save_family(tmp_path / "model", model_type, tie_word_embeddings=True), tmp_path / "base"
    reference(folder).model.save_pretrained(base)
    assert "norm.weight" in load_file(base / "model.safetensors")
    assert json.loads((base / "config.json").read_text())["architectures"][0].endswith("Model")
    assert_greedy(folder, generate(base)[0])
    assert not warnings()
    change_json(base / "config.json", tie_word_embeddings=False)
    with pytest.raises(ConfigError, match=f"lacks the weight {HEAD}"):
        generate(base)


@pytest.mark.parametrize("prefix", ["", "model.", "language_model.", "language_model.model.", "model.language_model."])
def test_each_prefix_that_transformers_saves_gives_the_standard_name(prefix):
    assert standard_name(f"{prefix}layers.0.mlp.up_proj.weight") == "model.layers.0.mlp.up_proj.weight"
    assert standard_name("language_model.lm_head.weight") == HEAD
    assert standard_name("vision_tower.encoder.layers.0.norm.weight") == "vision_tower.encoder.layers.0.norm.weight"


def test_dummy_weights_have_a_trained_models_size_and_norms_that_scale_by_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "gemma3_text"}))
    weights = Weights(None, torch.bfloat16, None)
    model = Gemma3(LayerContext(read_model_config(str(tmp_path)), Shard(), weights, QuantMethod(weights)))
    weights.load({})
    assert model.vocabulary.embedding.float().std().item() == pytest.approx(0.02, rel=0.05)
    x = torch.randn(3, 128)
    torch.testing.assert_close(model.norm(x).compute(), torch.nn.functional.rms_norm(x, (128,), eps=1e-6))
