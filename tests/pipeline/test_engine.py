"""Stages in subprocesses give the tokens and the log-probabilities of transformers' model, or of one rank."""

import re

import pytest

from tests.families import FULL, GEMMA4_MOE, LINEAR, save_family
from tests.lora.support import SCORED, assert_are_from, save_adapters
from tests.runtime.engine.replicas import harm_under_load
from tests.runtime.executors.support import rank_process
from tests.support import assert_greedy, greedy, random_prompts, reference, token_ids
from tests.training.support import trained
from vattn import LLM, SamplingParams, StructuredOutputsParams

ENGINE = {"device": "cpu", "max_model_len": 256, "kv_cache_memory": "64MiB", "max_num_batched_tokens": 32}
PROMPTS = random_prompts([90, 1, 37, 18, 5])


def staged(model, stages=2, **settings):
    return LLM(model, **ENGINE | settings, pipeline_parallel_size=stages, distributed_executor_backend="mp")


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("gemma3_text", {}, {}),  # Its stages have different windows, and its head is its embedding.
        ("gemma4_text", GEMMA4_MOE, {}),  # Its stages have different head sizes.
        ("gpt_oss", {}, {"kv_layout": "per-layer"}),
        ("deepseek_v3", {}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_stages_with_unlike_layers_compute_the_model(family, changes, settings, tmp_path, capfd):
    model = save_family(tmp_path, family, **changes)
    with staged(model, **settings) as llm:
        assert_are_from([reference(model)] * len(PROMPTS), llm.generate(PROMPTS, SCORED))
    assert "does not use" not in capfd.readouterr().err


def test_a_hybrid_resumes_from_snapshots_though_only_its_middle_stage_has_attention(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL, LINEAR, LINEAR], "tie_word_embeddings": False}
    model = save_family(tmp_path, "qwen3_5_text", **layers)
    with staged(model, 3) as llm:
        first = llm.generate(PROMPTS, greedy(6))
        retry, next_turn = llm.generate([PROMPTS[0], [*PROMPTS[2], *first[2].outputs[0].token_ids, 7]], greedy(6))
    assert (retry.num_cached_tokens, next_turn.num_cached_tokens) == (89, 42)
    for result in *first, retry, next_turn:
        assert_greedy(model, result)


def test_preempted_and_offloaded_requests_keep_their_tokens(tiny):
    prompts = random_prompts([70] * 3)
    with staged(tiny, kv_cache_memory="80KiB", page_size=4096, kv_offloading_size="1MiB") as llm:
        results = llm.generate(prompts, greedy(60))
        assert llm.stats().preemptions
        for crowding in random_prompts([150] * 4, seed=1):  # twice what the pool holds
            llm.generate(crowding, greedy(1))
        again = llm.generate(prompts, greedy(4))
    assert any(result.num_cached_tokens >= 64 for result in again)
    for result in results + again:
        assert_greedy(tiny, result)


def test_grammars_and_seeds_give_one_ranks_tokens_also_after_a_stage_is_killed(wordy):
    pattern, prompts = r"[a-f]{12,20}-\d{3}", [f"{nth} " + "word " * 3 * nth for nth in range(6)]
    held = StructuredOutputsParams(regex=pattern)
    params = [
        SamplingParams(
            seed=nth, n=2, max_tokens=30, frequency_penalty=0.5, structured_outputs=None if nth % 2 else held
        )
        for nth in range(6)
    ]
    with LLM(wordy, **ENGINE) as llm:
        expected = llm.generate(prompts, params)
    assert re.fullmatch(pattern, expected[0].outputs[0].text, re.ASCII)
    with staged(wordy) as llm:
        harm_under_load(llm, rank_process(llm, 0).kill, tokens=40)
        assert token_ids(llm.generate(prompts, params)) == token_ids(expected)
        assert llm.stats().restarts == 1


def test_adapters_sleep_and_new_weights_reach_every_stage_of_every_replica(tmp_path):
    model = save_family(tmp_path / "model", "qwen3", tie_word_embeddings=True)
    requests, models = save_adapters(tmp_path, model, {}, {"targets": ("layers.1.mlp.down_proj",)})
    with staged(model, data_parallel_size=2, enable_lora=True) as llm:
        llm.sleep(level=2)
        llm.wake_up()
        assert_are_from(models, llm.generate(PROMPTS[:3], greedy(6, logprobs=0), lora_request=requests))
        llm.update_weights((changed := trained(model)).named_parameters())
        llm.sleep(level=1)
        llm.wake_up()
        assert_are_from([changed] * len(PROMPTS), llm.generate(PROMPTS, SCORED))


def test_a_decoder_pools_on_its_last_stage(tiny):
    with LLM(tiny, **ENGINE, runner="pooling") as one, staged(tiny, runner="pooling") as two:
        for got, expected in zip(two.embed(PROMPTS), one.embed(PROMPTS), strict=True):
            assert got.outputs.embedding == pytest.approx(expected.outputs.embedding, abs=1e-5)
