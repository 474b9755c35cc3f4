"""Sliding windows in the whole engine: memory, the prefix cache, preemption and offloading."""

import pytest

from tests.families import save_family
from tests.support import assert_greedy, greedy, random_prompts
from vattn import LLM, ConfigError
from vattn.workers.attention.sdpa import TorchSdpa

LONG = {"max_position_embeddings": 4096, "head_dim": 64, "initializer_range": 0.08}  # 1 KiB a token in each layer


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("mistral"), "mistral", **LONG)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("gemma"), "gemma3_text", **LONG)


def engine(model, **more):
    return LLM(model, **{"device": "cpu", "page_size": 4096, "max_num_batched_tokens": 32} | more)


def answer(llm, model, prompt, length=4):
    (result,) = llm.generate(prompt, greedy(length))
    assert_greedy(model, result)
    return result


def test_a_request_runs_in_a_small_part_of_the_memory_that_its_tokens_would_take(mistral):
    with engine(mistral, kv_cache_memory="400KiB", max_model_len=4096) as llm:
        answer(llm, mistral, *random_prompts([1200]), 250)
        assert llm.stats().preemptions == 0
        assert llm.stats().token_bytes * 200 == 400 << 10


def test_the_context_limit_counts_only_the_global_layers_in_full(gemma):
    with pytest.raises(ConfigError, match="room for 1708 tokens"):
        engine(gemma, kv_cache_memory="2MiB", max_model_len=4096)
    with engine(gemma, kv_cache_memory="2MiB") as llm:
        answer(llm, gemma, *random_prompts([1704]))


def test_a_slot_that_has_slid_is_continued_but_not_branched_behind_its_window(gemma):
    (prompt,) = random_prompts([300])
    with engine(gemma) as llm:
        turn = prompt + answer(llm, gemma, prompt, 60).outputs[0].token_ids
        assert answer(llm, gemma, [*turn[:-10], 1, 2, 3]).num_cached_tokens == 350
        assert answer(llm, gemma, [*prompt[:200], 1, 2, 3]).num_cached_tokens == 0


def test_snapshots_keep_a_window_at_a_prompts_end_and_at_a_shared_system_prompt(gemma):
    system, *questions = random_prompts([200, 90, 70, 80])
    with engine(gemma) as llm:
        results = [answer(llm, gemma, system + question, 60) for question in (*questions, questions[0])]
        assert [result.num_cached_tokens for result in results] == [0, 0, 200, 289]
        assert llm.stats().snapshots == 4


def test_requests_that_come_together_share_a_prompt_longer_than_the_window(gemma):
    (prompt,) = random_prompts([224])
    with engine(gemma) as llm:
        results = llm.generate([[*prompt, token] for token in range(3)], greedy(50))
    assert [result.num_cached_tokens for result in results] == [0, 224, 224]
    for result in results:
        assert_greedy(gemma, result)


@pytest.mark.parametrize("layout", ["interleaved", "per-layer"])
def test_preempted_requests_come_out_the_same(gemma, layout):
    with engine(gemma, kv_cache_memory="640KiB", kv_layout=layout, kv_offloading_size="4MiB") as llm:
        results = llm.generate(random_prompts([20, 30, 10]), greedy(130))
        assert llm.stats().preemptions
    for result in results:
        assert_greedy(gemma, result)


def test_a_prefix_within_the_window_comes_back_from_host_memory(tmp_path):
    model = save_family(tmp_path, "gemma3_text", **LONG, sliding_window=150)
    short, *others = random_prompts([140, 400, 400, 400])
    with engine(model, kv_cache_memory="1400KiB", kv_offloading_size="16MiB") as llm:
        for prompt in (short, *others):
            answer(llm, model, prompt)
        assert answer(llm, model, short, 100).num_cached_tokens == 128


class FlatRows(TorchSdpa):
    """Finds a request's keys as FlashAttention does, and reads them in whole tiles."""

    tile = 16

    def attend(self, q, keys, values, spans):
        for req_id, first, used, length in zip(
            spans.req_ids, spans.cu_seqlens_k.tolist(), spans.seqused_k.tolist(), spans.lengths, strict=False
        ):
            assert first + used == req_id * keys.shape[1] + length
            values.flatten(0, 1)[first : first + -(-used // self.tile) * self.tile].sum()
            assert used >= min(length, spans.window or length)
        return super().attend(q, keys, values, spans)


class Unsliding(TorchSdpa):
    slides = False


def test_a_back_end_is_pointed_only_at_tiles_that_are_mapped(gemma):
    with engine(gemma, attention_backend=f"{__name__}:FlatRows") as llm:
        answer(llm, gemma, *random_prompts([250]), 60)


def test_a_back_end_without_windows_runs_only_contexts_within_the_window(mistral):
    with pytest.raises(ConfigError, match=r"has no sliding windows.*use torch-sdpa"):
        engine(mistral, attention_backend=f"{__name__}:Unsliding")
    with engine(mistral, attention_backend=f"{__name__}:Unsliding", max_model_len=33) as llm:
        answer(llm, mistral, *random_prompts([29]))
