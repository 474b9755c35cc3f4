"""Transfers that succeed, with each feature that changes what a cache holds."""

import pytest

from tests.families import save_family
from tests.images import models as images
from tests.lora.support import assert_are_from, save_adapters
from tests.runtime.cache.hybrids import checked, save_hybrid
from tests.runtime.disaggregation.pair import Pair
from tests.runtime.engine.test_windows import LONG
from tests.support import assert_greedy, greedy, random_prompts, token_ids, wait_until
from tests.workers.speculation.support import ENGINE, VOCAB, speculating, with_drafter
from tests.workers.speculation.test_catching_up import Watched
from vattn import LLM, SamplingParams
from vattn.runtime.disaggregation import decode, prefill
from vattn.workers.execution import kv_transfers

SCORED = greedy(6, logprobs=3)
DRAFTS = {"num_speculative_tokens": 3, "adaptive": False}


def test_long_prompts_are_received_and_short_ones_and_those_that_are_scored_are_computed(tiny):
    prompts = random_prompts([200, 39, 40, 1, 90, 70])
    params = [greedy(9)] * 4 + [SamplingParams(seed=1, max_tokens=9, ignore_eos=True, repetition_penalty=2)]
    params += [greedy(9, prompt_logprobs=0)]
    with Pair(tiny) as pair, LLM(tiny, device="cpu") as single:
        results = pair.decode.generate(prompts, params)
        assert token_ids(results) == token_ids(single.generate(prompts, params))
        assert len(results[-1].prompt_logprobs) == 70
        assert pair.outcome == (3, 199 + 39 + 89, 0)
        assert pair.computed_by_decode == 3 + 39 + 1 + 70 + 6 * 8
        wait_until(lambda: pair.prefill.stats().finished == {"length": 3})
        assert pair.prefill.stats().transferred_tokens == 199 + 39 + 89


def test_neither_side_repeats_what_it_has_cached(tiny):
    first, more, short = random_prompts([100, 60, 30])
    with Pair(tiny, page_size=4096) as pair:
        results = pair.decode.generate([first], greedy(6, n=3, temperature=1, logprobs=3))
        assert pair.outcome == (1, 99, 0)
        results += pair.decode.generate([first[:77] + more, first + short], SCORED)
        assert pair.outcome == (2, 99 + 59, 0)
        assert pair.prefill.stats().cached_tokens == 77
        pair.decode.reset_prefix_cache()
        results += pair.decode.generate([first], SCORED)
        assert pair.outcome == (3, 99 + 59 + 99, 0)
        assert pair.prefill.stats().cached_tokens == 77 + 99
        results += pair.decode.generate([first], greedy(6, logprobs=3, cache_salt="other"))
        assert pair.prefill.stats().cached_tokens == 77 + 99
    assert checked(tiny, results) == [0, 77, 100, 0, 0]


@pytest.mark.parametrize("settings", [{"kv_layout": "per-layer"}, {"enable_prefix_caching": False}])
def test_pieces_and_steps_of_any_size_fit_together(tiny, monkeypatch, settings):
    token_bytes = 512
    monkeypatch.setattr(kv_transfers, "PIECE_BYTES", 7 * token_bytes)
    monkeypatch.setattr(decode, "MAX_STEP_BYTES", 5 * token_bytes)
    monkeypatch.setattr(prefill, "MAX_UNSENT_BYTES", 20 * token_bytes)
    with Pair(tiny, **settings) as pair:
        assert pair.decode.stats().token_bytes == token_bytes
        checked(tiny, pair.decode.generate(random_prompts([150, 77, 41]), SCORED))
        assert pair.outcome == (3, 149 + 76 + 40, 0)


def test_prompts_that_do_not_fit_together_take_turns_on_both_sides(tiny):
    with Pair(tiny, page_size=4096, kv_cache_memory="200KiB", max_model_len=320) as pair:
        running = []
        pair.submit = lambda job: running.append(pair.decode.stats().running) or Pair.submit(pair, job)
        results = pair.decode.generate(random_prompts([250, 240, 260]), greedy(1))
        assert (pair.outcome, running) == ((3, 750 - 3, 0), [1, 1, 1])
        results += pair.decode.generate(random_prompts([140, 150, 130], seed=1), greedy(100))  # which outgrow the pool
    for result in results:
        assert_greedy(tiny, result)


def test_a_hybrids_state_arrives_as_the_snapshot_that_later_prompts_resume_from(tmp_path):
    model, (prompt, more) = save_hybrid(tmp_path, "qwen3_5_text"), random_prompts([100, 50])
    chat = [{"role": "user", "content": "What is virtual memory, and what is it good for?"}]
    with Pair(model) as pair:
        assert checked(model, pair.decode.generate([prompt], greedy(6, n=2, temperature=1, logprobs=3))) == [0]
        assert pair.outcome == (1, 99, 0)
        assert checked(model, pair.decode.generate([prompt + more], SCORED)) == [99]
        assert (pair.outcome, pair.jobs[-1].start) == ((2, 99 + 50, 0), 99)
        (asked,) = pair.decode.chat(chat, SCORED)
        chat += [{"role": "assistant", "content": "Maps."}, {"role": "user", "content": "Why?"}]
        before_thought = len(asked.prompt_token_ids) - 3
        assert checked(model, [asked, *pair.decode.chat(chat, SCORED)]) == [0, before_thought]
        pair.decode.reset_prefix_cache()
        assert checked(model, pair.decode.generate([prompt], SCORED)) == [0]  # which the prefill engine has whole
        assert pair.outcome == (4, 99 + 50 + before_thought + 99, 0)
        for tail in more, more[::-1]:  # No state is at hand where these leave that prompt.
            assert checked(model, pair.decode.generate([prompt[:60] + tail], SCORED)) == [0]


def test_windows_slide_on_both_sides_and_keep_their_snapshots(tmp_path):
    model = save_family(tmp_path, "gemma3_text", **LONG)
    system, *questions = random_prompts([300, 90, 70, 80])
    with Pair(model, page_size=4096, kv_cache_memory="2MiB") as pair:
        results = [pair.decode.generate([system + each], SCORED)[0] for each in questions]
        assert pair.decode.stats().peak_running_bytes < 0.7 * 390 * pair.decode.stats().token_bytes
        pair.decode.reset_prefix_cache()
        results += pair.decode.generate([system + questions[0]], SCORED)
        assert pair.outcome == (4, 389 + 369 + 79 + 389, 0)
    assert checked(model, results) == [0, 0, 300, 0]


@pytest.mark.parametrize(("case", "stages"), [("ngram", 1), ("draft_model", 1), ("eagle3", 1), ("mtp", 1), ("mtp", 2)])
def test_a_drafter_drafts_as_if_it_had_seen_the_prompt(tmp_path, case, stages):
    model, method, _ = with_drafter(tmp_path, case)
    settings = ENGINE | ({"pipeline_parallel_size": stages, "distributed_executor_backend": "mp"} if stages > 1 else {})
    with Pair(model, speculative_config=DRAFTS | method, **settings) as pair, speculating(model, method) as single:
        for prompt in random_prompts([70, 45], vocab_size=VOCAB):
            assert token_ids(pair.decode.generate([prompt], greedy(24))) == token_ids(
                single.generate([prompt], greedy(24))
            )
        assert pair.outcome == (2, 69 + 44, 0)
        assert pair.decode.stats().accepted_by_position == single.stats().accepted_by_position
        assert single.stats().accepted_tokens


@pytest.mark.parametrize("case", ["draft_model", "draft_model-gemma3_text"])
def test_a_draft_models_cache_is_right_whatever_either_side_had_cached(tmp_path, monkeypatch, case):
    (model, method, _), pairs, caught_up = with_drafter(tmp_path, case), [], []

    def start(model, method, **settings):
        pairs.append(Pair(model, speculative_config=DRAFTS | method, **ENGINE | settings))
        return pairs[0].decode

    def send(command):
        caught_up.extend(len(each.token_ids) // 4 for each in command.step.catch_ups)
        type(executor).send(executor, command)

    def after_a_turn_without_drafts(prompt, max_tokens):
        (result,), _ = watched.run([prompt], [0], max_tokens)
        return prompt + result.outputs[0].token_ids

    first, other, more = random_prompts([41, 41, 42], vocab_size=VOCAB)
    watched = Watched(monkeypatch, model, method["model"], start)
    with pairs[0] as pair:
        executor = pair.decode.engine._executor
        executor.send = send
        assert watched.run([after_a_turn_without_drafts(first, 4) + more], [3])[1] != [0]
        assert caught_up[:2] == [4, 1]  # what the hit lacks, and then the prompt's last token

        pair.decode.reset_prefix_cache()
        wait_until(lambda: pair.prefill.stats().finished == {"length": 2})
        lengths = pair.prefill.engine._scheduler.slots.draft_model_tokens
        lengths[:] = [0] * len(lengths)  # as for a hit in host memory
        assert watched.run([first + more[::-1]], [3])[1] != [0]
        assert max(caught_up[2:]) == 1

        # This time the hit's gap stays, so what arrives behind it does not count. A window has left that gap behind.
        prompt = after_a_turn_without_drafts(after_a_turn_without_drafts(other, 4) + more, 1)
        assert (watched.run([prompt], [3])[1] == [0]) == ("gemma3" in case)
        assert pair.outcome == (5, 2 * (40 + 42) + 82, 0)


def test_a_prompt_is_computed_with_its_adapter(tiny, tmp_path):
    requests, models = save_adapters(tmp_path, tiny, {})
    named = [f"{requests[1].lora_name}={requests[1].lora_path}"]
    with Pair(tiny, enable_lora=True, lora_modules=named) as pair:
        assert_are_from(models, pair.decode.generate(random_prompts([60]) * 2, SCORED, lora_request=requests))
        assert pair.outcome == (2, 2 * 59, 0)


def test_images_are_encoded_by_the_prefill_engine(tmp_path):
    model = images.save_model(tmp_path, "qwen3_vl")
    chats = [[images.user(images.A, "What do you see in the first picture?", images.B, "And here?")]]
    with Pair(model) as pair:
        images.assert_matches(model, chats, pair.decode.chat(chats, images.GREEDY))
        assert (pair.decode.stats().transfers, pair.computed_by_decode) == (1, images.GREEDY.max_tokens)


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_sends_to_its_own_peer(tmp_path, split):
    model = save_family(tmp_path, "qwen3_5_text")
    with Pair(model, distributed_executor_backend="mp", **{split: 2}) as pair:
        checked(model, pair.decode.generate(random_prompts([150, 9, 70]), SCORED))
        assert pair.outcome == (2, 149 + 69, 0)
        assert len(set(pair.jobs[0].receivers)) == 2
