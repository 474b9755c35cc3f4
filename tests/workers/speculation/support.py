"""Small models with drafters, and random calls. With so few tokens, even a random drafter is sometimes right."""

import copy
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import FULL, LINEAR, save_family
from tests.support import reference, token_ids
from tests.workers.speculation.heads import Eagle3, GlmMtp, Mtp
from vattn import LLM, SamplingParams

VOCAB, CONTEXT = 24, 96
SMALL = {"vocab_size": VOCAB, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
SMALL |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
ENGINE = {"device": "cpu", "dtype": "float32", "max_model_len": CONTEXT, "max_num_seqs": 8}
ENGINE |= {"max_num_batched_tokens": 32, "kv_cache_memory": "64MiB"}


def small_model(folder, model_type, **changes):
    changes |= {
        "gemma4_text": {"vocab_size_per_layer_input": VOCAB},
        "deepseek_v3": {"num_key_value_heads": 4},
    }.get(model_type, {})
    return save_family(folder / "target", model_type, **SMALL | changes)


def with_drafter(folder, case):
    """The target's folder, the method's settings, and the head in plain torch if there is one."""
    method, _, variant = case.partition("-")
    if case in ("mtp-glm4_moe", "mtp-deepseek_v3"):
        model = small_model(folder, variant, num_nextn_predict_layers=1)
        head = GlmMtp(reference(model), model)
    elif method == "mtp":
        model = small_model(folder, variant or "qwen3_5_text", layer_types=[LINEAR, FULL, LINEAR])
        head = Mtp(copy.deepcopy(reference(model)), model)
    elif method == "eagle3":
        model = small_model(folder, "llama", num_hidden_layers=3 if variant else 7)
        head = Eagle3(reference(model), folder / "head", speculators=bool(variant))
    else:
        model = small_model(folder, variant or "llama")
        drafter = {"model": disturbed(model, folder / "draft")} if method == "draft_model" else {}
        return model, {"method": method} | drafter, None
    return model, head.save(), head


def disturbed(model, folder):
    """A copy that agrees with the model on most tokens."""
    tensors = load_file(path := shutil.copytree(model, folder) / "model.safetensors")
    save_file({name: each + 0.01 * torch.randn_like(each) for name, each in tensors.items()}, path)
    return str(folder)


def speculating(model, method, drafts=3, **settings):
    config = {"num_speculative_tokens": drafts, "adaptive": False} | method
    return LLM(model, speculative_config=config, **ENGINE | settings)


def random_call(seed, count=10):
    """Prompts that share prefixes, under every sampling feature. Some run to the context's last token."""
    rng, prompts, params = random.Random(seed), [], []
    stem = rng.choices(range(VOCAB), k=70)
    for nth in range(count):
        prompts.append(stem[: rng.choice([0, 0, 20, 45, 70])] + rng.choices(range(VOCAB), k=rng.choice([1, 2, 9])))
        features = [
            {"temperature": 0},
            {"top_p": 0.8, "top_k": 9, "min_p": 0.02},
            {"presence_penalty": 0.6, "frequency_penalty": 0.4, "repetition_penalty": 1.3},
            {"logit_bias": {3: 8.0, 4: 8.0}},
            {"logprobs": 2},
            {"prompt_logprobs": 1},
            {"stop_token_ids": [3, 7], "min_tokens": 6},
            {"n": 2},
        ]
        settings = {"temperature": rng.choice([1.0, 6.0]), "seed": rng.randrange(99), "max_tokens": rng.randint(7, 28)}
        for feature in features[nth % len(features)], *rng.sample(features, 2):
            settings |= feature
        settings["max_tokens"] = min(settings["max_tokens"], CONTEXT - len(prompts[-1]))
        if nth == 1:
            settings["allowed_token_ids"] = [2, 3, 5, 8]
        params.append(SamplingParams(**settings | ({"n": 1} if settings["temperature"] == 0 else {})))
    return prompts, params


def assert_same(results, expected, tolerance=1e-3):
    def scores(result):
        rows = [
            *(result.prompt_logprobs or [None])[1:],
            *(row for each in result.outputs for row in each.logprobs or ()),
        ]
        return [entry.logprob for row in rows for entry in row.values()]

    assert token_ids(results) == token_ids(expected)
    for result, wanted in zip(results, expected, strict=True):
        assert [each.finish_reason for each in result.outputs] == [each.finish_reason for each in wanted.outputs]
        assert scores(result) == pytest.approx(scores(wanted), abs=tolerance)


def assert_changes_nothing(model, method, seeds=(0,), ranks=None, **settings):
    """Returns the speculating engine's statistics. Only that engine gets the settings in `ranks`."""
    with (
        LLM(model, **ENGINE | settings | {"enforce_eager": True}) as plain,
        speculating(model, method, **settings | (ranks or {})) as llm,
    ):
        for seed in seeds:
            prompts, params = random_call(seed)
            expected = plain.generate(prompts, params)
            assert_same(llm.generate(prompts, params), expected)
            # A next turn goes on from the K and V, or the state, that the accepted drafts have left.
            turns = [each.prompt_token_ids + each.outputs[0].token_ids + [1] for each in expected]
            turns = [turn[: CONTEXT - each.max_tokens] for turn, each in zip(turns, params[:5], strict=False)]
            assert_same(llm.generate(turns, params[:5]), plain.generate(turns, params[:5]))
        stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.cached_tokens
    return stats
