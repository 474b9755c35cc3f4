"""--hf-overrides."""

import json
import shutil

import pytest
from transformers import Phi3Config

from tests.families import GEMMA
from tests.support import TINY, assert_greedy, greedy, save_random
from tests.text_models import change_json
from vattn import LLM, ConfigError
from vattn.runtime.config import EngineConfig
from vattn.workers.spec.overrides import with_overrides

LINEAR, YARN = {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}
YARN |= {"original_max_position_embeddings": 512}


@pytest.mark.parametrize("keyword", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [{"rope_theta": 5e5, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 5e5}}],
    ids=["old", "new"],
)
def test_a_rope_override_takes_effect_and_keeps_the_rest_in_either_spelling(tmp_path, stored, keyword):
    (tmp_path / "config.json").write_text(json.dumps(TINY | stored | {"architectures": ["LlamaForCausalLM"]}))

    def read(**settings):
        model = EngineConfig.of(tmp_path, **settings).read_model()
        return model.ropes[0]["rope_type"], model.ropes[0]["rope_theta"], model.max_positions

    assert read() == ("linear", 5e5, 1024)
    assert read(hf_overrides={keyword: YARN}) == read(rope_scaling=json.dumps(YARN)) == ("yarn", 5e5, 2048)
    assert read(rope_theta=1e4) == ("linear", 1e4, 1024)


def test_a_nested_config_is_merged_and_other_values_are_replaced():
    stored = {"text_config": {"a": 1, "b": 2}, "quantization_config": {"quant_method": "fp8"}}
    merged = with_overrides(stored, {"text_config": {"b": 3}, "quantization_config": {}})
    assert (merged, stored["text_config"]["b"]) == ({"text_config": {"a": 1, "b": 3}, "quantization_config": {}}, 2)
    with pytest.raises(ConfigError, match="Override its rope_parameters"):
        with_overrides(GEMMA, {"rope_theta": 1})


@pytest.mark.parametrize("general", [False, True])
def test_the_model_runs_as_if_its_file_had_been_edited(tiny, tmp_path, general):
    model = save_random(tmp_path / "phi", Phi3Config(**TINY, pad_token_id=0, eos_token_id=2)) if general else tiny
    edited = shutil.copytree(model, tmp_path / "edited")
    change_json(edited / "config.json", rms_norm_eps=0.5)
    with LLM(model, device="cpu", hf_overrides={"rms_norm_eps": 0.5}) as llm:
        (result,) = llm.generate([5, 6, 7], greedy(8))
    assert_greedy(str(edited), result)
    with pytest.raises(AssertionError):
        assert_greedy(model, result)
