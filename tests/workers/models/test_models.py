"""Small random Llamas against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import TINY, assert_greedy, greedy, random_prompts, reference_logprobs, save_random_llama
from vattn import LLM

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
(PROMPT,) = random_prompts([150])


def run(folder, **settings):
    """The result, and the log-probabilities of the prompt's tokens."""
    with LLM(folder, device="cpu", **settings) as llm:
        (result,) = llm.generate([PROMPT], greedy(6, prompt_logprobs=0))
    scored = zip(PROMPT[1:], result.prompt_logprobs[1:], strict=True)
    return result, torch.tensor([entry[token].logprob for token, entry in scored])


def transformers_scores(folder, dtype=torch.float32):
    return reference_logprobs(folder, PROMPT, dtype)[range(len(PROMPT) - 1), PROMPT[1:]]


def assert_like_transformers(folder):
    result, scores = run(folder)
    torch.testing.assert_close(scores, transformers_scores(folder), atol=1e-3, rtol=0)
    assert_greedy(folder, result)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"head_dim": 22},
        {"num_key_value_heads": 8},
        {"num_key_value_heads": 1, "vocab_size": 259, "rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0}},
    ],
    ids=["tied", "biases", "head_dim", "mha", "mqa", "llama3", "linear"],
)
def test_each_kind_of_llama_computes_what_transformers_does(tmp_path, changes):
    assert_like_transformers(save_random_llama(tmp_path, **changes))


@pytest.mark.parametrize("scaling", [None, {"rope_type": "llama3", **LLAMA3}, {"type": "linear", "factor": 2.0}])
def test_the_old_spelling_of_rope_is_read(tiny, tmp_path, scaling):
    path = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | {"rope_theta": 500000, "rope_scaling": scaling}))
    assert_like_transformers(str(path.parent))
    assert not torch.allclose(transformers_scores(str(path.parent)), transformers_scores(tiny), atol=0.1)


def test_a_sharded_checkpoint_loads(tmp_path):
    folder = save_random_llama(tmp_path, max_shard_size="200KB")
    assert len(list(Path(folder).glob("*.safetensors"))) > 2
    assert_like_transformers(folder)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_types_are_about_as_exact_as_in_transformers(tiny, dtype):
    exact = transformers_scores(tiny)
    theirs = (transformers_scores(tiny, getattr(torch, dtype)) - exact).abs().mean()
    ours = (run(tiny, dtype=dtype)[1] - exact).abs().mean()
    assert theirs / 10 < ours < 1.5 * theirs


def test_dummy_weights_need_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "llama"}))
    result, scores = run(tmp_path, load_format="dummy")
    assert (len(result.outputs[0].token_ids), result.outputs[0].text) == (6, "")
    assert scores.isfinite().all()
