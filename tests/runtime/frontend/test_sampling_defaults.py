"""--generation-config and --override-generation-config."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from tests.support import greedy
from vattn import LLM, AsyncLLM, ConfigError, SamplingParams
from vattn.runtime.config import EngineConfig
from vattn.runtime.frontend.sampling_defaults import log_unused_recommendations, read_sampling_defaults

RECOMMENDED = {"do_sample": True, "temperature": 0.6, "top_k": 1, "top_p": 1.0, "max_new_tokens": 20}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = Path(shutil.copytree(tiny, tmp_path_factory.mktemp("recommending") / "model"))
    (folder / "generation_config.json").write_text(json.dumps(RECOMMENDED), "utf-8-sig")
    return str(folder)


def defaults(model, **settings):
    config = EngineConfig(model, **settings)
    return read_sampling_defaults(config, config.read_model())


def test_the_file_counts_only_if_it_is_asked_for_and_overrides_go_on_top(model, tiny):
    fields, overrides = {"temperature": 0.6, "top_k": 1, "top_p": 1.0}, {"top_k": None, "max_new_tokens": 7}
    assert defaults(model) == defaults(model, generation_config="vllm") == ({}, None, None)
    assert defaults(model, generation_config="auto") == (fields, 20, None)
    assert defaults(tiny, generation_config=model) == (fields, 20, 20)
    assert defaults(model, override_generation_config='{"min_p": 0.1}') == ({"min_p": 0.1}, None, None)
    both = defaults(model, generation_config="auto", override_generation_config=overrides)
    assert both == ({"temperature": 0.6, "top_p": 1.0}, 7, 7)
    assert [both.output_limit(SamplingParams(max_tokens=n), room=6 + (n == 9) * 9) for n in (None, 3, 9)] == [6, 3, 7]


def test_a_user_who_has_not_chosen_is_told_what_the_model_recommends(model, tiny, caplog):
    for config in (EngineConfig(tiny), EngineConfig(model, generation_config="vllm"), EngineConfig(model)):
        log_unused_recommendations(config, config.read_model())
    (notice,) = caplog.messages
    assert "recommends temperature=0.6, top_k=1, max_new_tokens=20. --generation-config auto" in notice


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"generation_config": "atuo"}, "must be auto, vllm, or a folder"),
        ({"override_generation_config": {"temprature": 1}}, "takes temperature, .* not temprature"),
        ({"override_generation_config": {"top_p": 2}}, "In --override-generation-config, top_p must be"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "max_new_tokens must be"),
    ],
)
def test_a_bad_default_is_refused_at_the_start(model, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(model, device="cpu", **settings)


def test_a_python_call_gets_the_defaults_only_without_sampling_params(model):
    with AsyncLLM(model, device="cpu", generation_config="auto") as llm:

        def tokens(params):
            return asyncio.run(llm.generate([5, 6], params))[0].outputs[0].token_ids

        assert tokens(None) == tokens(greedy(20, ignore_eos=False))
        assert tokens(SamplingParams(seed=1, ignore_eos=True)) != tokens(greedy(16))
