"""A drafter that does not fit is refused at the start, with the cause."""

import json

import pytest

from tests.workers.speculation.support import small_model, speculating, with_drafter
from vattn import ConfigError
from vattn.cli.dry_run import report
from vattn.runtime.config import EngineConfig


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "give a method"),
        ({"method": "medusa"}, "one of ngram, draft_model, mtp, eagle3, not 'medusa'"),
        ({"method": ["ngram"]}, "method must be text"),
        ({"method": "ngram", "num_speculative_tokens": None}, "num_speculative_tokens must be .* missing"),
        ({"method": "ngram", "num_speculative_tokens": 1.5}, "a whole number from 1 to 31, not 1.5"),
        ({"method": "ngram", "parallel_drafting": True}, "does not support parallel_drafting"),
        ({"method": "ngram", "adaptive": 3}, "adaptive must be true or false"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "prompt_lookup_max must be .* from 4"),
        ({"method": "ngram", "synthetic_acceptance_length": 2}, "needs .rejection_sample_method"),
        ({"method": "ngram", "rejection_sample_method": "synthetic", "synthetic_acceptance_length": 5}, "from 1 to 4"),
        ({"method": "ngram", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size must be 1"),
        ({"method": "draft_model"}, "draft_model needs a model"),
        ({"method": "mtp"}, "mtp is for Qwen3.5.* is a LlamaForCausalLM"),
    ],
)
def test_a_bad_setting_is_named(tiny, given, cause):
    with pytest.raises(ConfigError, match=f"--speculative-config: .*{cause}"):
        speculating(tiny, given)


def test_a_pooling_model_is_refused(tiny):
    with pytest.raises(ConfigError, match="pooling model, which generates no tokens to draft"):
        speculating(tiny, {"method": "ngram"}, runner="pooling")


def test_a_drafter_for_another_model_is_refused(tiny, tmp_path):
    model, eagle, _ = with_drafter(tmp_path, "eagle3-speculators")
    hybrid = small_model(tmp_path / "hybrid", "qwen3_5_text")
    (variant := tmp_path / "variant").mkdir()
    (variant / "config.json").write_text(json.dumps({"draft_vocab_size": 9, "model_type": "qwen3", "fc_norm": True}))
    for target, method, cause in [
        (model, eagle | {"model": str(variant)}, "does not run: fc_norm is True, model_type is 'qwen3'"),
        (tiny, {"model": model}, "has 24 tokens and .* has 256"),
        (model, {"model": hybrid}, "has recurrent layers"),
        (tiny, eagle, "needs hidden_size of 128, and .* has 64"),
        (model, eagle | {"model": model}, "is no EAGLE-3 head"),
        (small_model(tmp_path / "shallow", "llama"), eagle, r"reads the layers \[0, 1, 2\]"),
        (hybrid, {"method": "qwen3_next_mtp"}, "has no MTP head"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            speculating(target, method)


def test_a_draft_model_must_suit_the_engines_settings_too(tmp_path):
    model = small_model(tmp_path, "llama")
    for family, changes, settings, cause in [
        ("deepseek_v3", {}, {"kv_cache_dtype": "fp8"}, "has latent attention, which has no FP8 cache"),
        ("gemma3_text", {}, {"dtype": "float16"}, "overflow float16"),
        ("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, {"tensor_parallel_size": 2}, "drafter's 1 h"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            speculating(model, {"model": small_model(tmp_path / family, family, **changes)}, **settings)


def test_heads_take_dummy_weights_and_vllms_ways_to_say_off_work(tmp_path):
    model, eagle, _ = with_drafter(tmp_path, "eagle3-speculators")
    (tmp_path / "head" / "model.safetensors").unlink()
    for target, method in (model, eagle), (small_model(tmp_path / "hybrid", "qwen3_5_text"), {"method": "mtp"}):
        with speculating(target, method, load_format="dummy") as llm:
            llm.generate([[1, 2, 3]])
            assert llm.stats().drafts
    text = report(EngineConfig(model, speculative_config=eagle | {"num_speculative_tokens": 1}), {})
    assert "counted in the cache below, but not in the weights" in text
    for off in None, "None", {}, json.dumps({}):
        assert EngineConfig(model, speculative_config=off).speculative_config is None
