"""A model's own code runs only if it is trusted, and no weights are unpickled."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import Phi3Config, dynamic_module_utils

from tests.support import TINY, assert_greedy, greedy, save_random, token_ids
from tests.text_models import change_json
from vattn import LLM, ConfigError, InvalidRequestError

CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

pathlib.Path({ran!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""
AUTO_MAP = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}


@pytest.fixture
def ran(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def folder(wordy, tmp_path, ran, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers would ask, if it were left to decide
    folder = Path(shutil.copytree(wordy, tmp_path / tmp_path.name))
    (folder / "own.py").write_text(CODE.format(ran=str(ran)))
    return folder


@pytest.fixture(scope="module")
def general(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("phi"), Phi3Config(**TINY, pad_token_id=0, eos_token_id=2))


def output(model, **settings):
    with LLM(model, device="cpu", **settings) as llm:
        return llm.generate([5, 6, 7], greedy(6))


def test_a_models_code_runs_only_with_the_flag(wordy, folder, ran):
    change_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=AUTO_MAP)
    with pytest.raises(ConfigError, match=r"own\.OwnForCausalLM.*--trust-remote-code"):
        output(folder)
    assert not ran.exists()
    assert_greedy(wordy, output(folder, trust_remote_code=True)[0])
    assert ran.exists()
    with pytest.raises(InvalidRequestError, match="context length is 8"):
        output(folder, trust_remote_code=True, hf_overrides={"max_position_embeddings": 8})


def test_a_tokenizers_code_runs_only_with_the_flag(folder, ran):
    classes = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    change_json(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=classes)
    with pytest.raises(ConfigError, match="--trust-remote-code"):
        output(folder)
    assert not ran.exists()
    output(folder, trust_remote_code=True)
    assert ran.exists()


@pytest.mark.parametrize("trusted", [False, True])
def test_a_known_architecture_needs_none_of_the_code_that_it_brings(general, folder, ran, trusted):
    for _ in ("a family", "the Transformers fallback"):
        change_json(folder / "config.json", auto_map=AUTO_MAP)
        output(folder, trust_remote_code=trusted, skip_tokenizer_init=True)
        shutil.copytree(general, folder, dirs_exist_ok=True)
    assert not ran.exists()


def test_weights_are_never_unpickled(general, tmp_path, monkeypatch):
    folder, wanted = Path(shutil.copytree(general, tmp_path / "model")), token_ids(output(general))
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(load_file(folder / "model.safetensors"), folder / name)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was loaded"))
    change_json(folder / "config.json", transformers_weights="adapter_model.bin")
    assert token_ids(output(folder, trust_remote_code=True)) == wanted
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"pickled .* never loaded"):
        output(folder, trust_remote_code=True)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "pytorch_model.bin"}}')
    with pytest.raises(ConfigError, match="pickles are never loaded"):
        output(folder, trust_remote_code=True)
