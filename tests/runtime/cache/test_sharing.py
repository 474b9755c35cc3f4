"""The prefix cache, through a whole engine."""

import itertools
import random
import threading

import pytest

from tests.runtime.engine.replicas import harm_under_load
from tests.support import assert_greedy, greedy, random_prompts, reference_logprobs, token_ids, wait_until
from vattn import LLM

TOKEN_BYTES = 512


@pytest.fixture(scope="module")
def engine(tiny):
    with LLM(tiny, device="cpu", max_num_batched_tokens=64) as llm:
        yield llm


@pytest.fixture
def llm(engine):
    engine.reset_prefix_cache()
    return engine


@pytest.fixture(scope="module")
def unshared(tiny):
    with LLM(tiny, device="cpu", enable_prefix_caching=False) as llm:
        yield llm


@pytest.mark.parametrize(("seed", "layout"), [(0, "interleaved"), (1, "interleaved"), (2, "per-layer")])
def test_sharing_changes_no_output_over_a_random_tree_of_prompts(tiny, unshared, seed, layout):
    rng, history = random.Random(seed), random_prompts([150], seed)

    def branch():
        stem = rng.choice(history)
        stem = stem[: rng.choice([len(stem), len(stem), rng.randrange(len(stem))])][:190]
        return stem + rng.choices(range(256), k=rng.choice([0, 1, 7, 30])) or [1]

    settings = {"kv_cache_memory": 416 * TOKEN_BYTES, "page_size": 4096, "max_num_batched_tokens": 96}
    with LLM(tiny, device="cpu", kv_layout=layout, max_model_len=384, **settings) as llm:
        for _ in range(5):
            prompts = [branch() for _ in range(6)]
            params = [greedy(rng.choice([1, 10, 150])) for _ in prompts]
            aborted = llm._frontend.prepare(branch(), greedy(150))
            harm_under_load(llm, aborted.abort, tokens=3)
            llm._frontend.submit([aborted])
            wait_until(lambda aborted=aborted: aborted.requests[0].finish_reason == "abort")
            results = llm.generate(prompts, params)
            assert token_ids(results) == token_ids(unshared.generate(prompts, params))
            history += [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
        # The run was as hard as it was meant to be.
        stats, again = llm.stats(), llm.generate(history[1:7], greedy(1))
        assert stats.preemptions
        assert stats.cached_tokens > stats.prompt_tokens / 5
        assert any(result.num_cached_tokens < len(result.prompt_token_ids) - 2 for result in again)
    assert unshared.stats().cached_tokens == 0


def test_a_next_turn_computes_only_what_is_new(tiny, llm):
    (first,) = llm.generate(random_prompts([70]), greedy(20))
    (second,) = llm.generate([first.prompt_token_ids + first.outputs[0].token_ids + [5, 6, 7]], greedy())
    assert second.num_cached_tokens == 70 + 19
    assert_greedy(tiny, second)
    assert sum(slot.cached > 0 for slot in llm._frontend.engine._scheduler.ledger.slots) == 1, "not in place"


def test_requests_that_arrive_together_compute_their_prefix_once(tiny, llm):
    (prefix,) = random_prompts([300])
    results = llm.generate([[*prefix, ending, 9] for ending in range(6)], greedy())
    assert [result.num_cached_tokens for result in results] == [0] + [300] * 5
    # In pages of 128 tokens: a slot mapped eagerly, and one page of its own for each branch.
    assert llm.stats().peak_running_bytes <= (4 + 5) * 128 * TOKEN_BYTES
    for result in results:
        assert_greedy(tiny, result)


def test_choices_share_their_prompt(llm):
    before = llm.stats().cached_tokens
    (result,) = llm.generate(random_prompts([100]), greedy(n=3, temperature=1.0, seed=0))
    assert llm.stats().cached_tokens - before == 2 * 99
    assert all(a.token_ids != b.token_ids for a, b in itertools.combinations(result.outputs, 2))


@pytest.mark.parametrize("length", [1, 128, 129, 200])  # a page holds 128 tokens
def test_a_prompt_that_is_cached_whole_gives_the_same_output(tiny, llm, length):
    for cached in (0, length - 1, length - 1):
        (result,) = llm.generate(random_prompts([length]), greedy(40))
        assert result.num_cached_tokens == cached
        assert_greedy(tiny, result)


def test_a_cached_prompt_still_gets_its_log_probabilities(tiny, llm):
    (prompt,) = random_prompts([150])
    llm.generate([prompt], greedy())
    (result,) = llm.generate([prompt], greedy(prompt_logprobs=0))
    scores = [entry[token].logprob for token, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
    assert scores == pytest.approx(reference_logprobs(tiny, prompt)[range(149), prompt[1:]].tolist(), abs=1e-3)


def test_nothing_is_shared_across_a_salt_or_a_reset(llm):
    def cached(salt):
        return llm.generate(random_prompts([50]), greedy(cache_salt=salt))[0].num_cached_tokens

    assert [cached(salt) for salt in (None, "a", "b", "a", None)] == [0, 0, 0, 49, 49]
    llm.reset_prefix_cache()
    assert cached("a") == 0


@pytest.mark.parametrize("offloading", [None, "1MiB"])
def test_a_reset_does_not_wait_for_a_queue_in_which_every_step_ends_a_request(tiny, offloading):
    with LLM(tiny, device="cpu", max_num_seqs=4, max_num_batched_tokens=70, kv_offloading_size=offloading) as llm:
        queue = llm._frontend.prepare_all([(prompt, greedy(1)) for prompt in random_prompts([70] * 100)])
        has_begun, was_reset = threading.Event(), threading.Event()

        def hold_for_the_reset():
            has_begun.set()
            wait_until(lambda: not llm._frontend.engine._inbox.empty())

        # The engine pauses twice, so that it cannot empty the queue while this thread waits for a core.
        harm_under_load(llm, hold_for_the_reset, tokens=1)
        llm._frontend.submit(queue)
        assert has_begun.wait(60)
        harm_under_load(llm, lambda: was_reset.wait(60), tokens=50)
        try:
            llm.reset_prefix_cache()
            assert llm.stats().waiting
        finally:
            was_reset.set()
