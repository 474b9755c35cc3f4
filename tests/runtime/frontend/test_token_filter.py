"""bad_words and allowed_token_ids."""

import random
import re
from array import array
from dataclasses import replace

import pytest

from tests.support import greedy, reference_logprobs, token_ids
from tests.text_models import EOS
from vattn import LLM, InvalidRequestError, SamplingParams
from vattn.runtime.token_filter import TokenFilter, ban

SMALL = {"max_model_len": 200, "max_num_seqs": 16, "kv_cache_memory": "64MiB"}
# The tokenizer of `wordy` writes a space, as ▁, before every text. So the word "cd" is the tokens ▁c and d.
D, E, SPACE_C, SPACE_X = 263, 264, 288, 309
WORDS = {"cd": [SPACE_C, D], "cee": [SPACE_C, E, E], "x": [SPACE_X]}
ALLOWED = [SPACE_C, D, E, SPACE_X]
FILTERED = greedy(60, allowed_token_ids=ALLOWED, bad_words=list(WORDS))


def completes_a_word(output, words):
    return any(output[-len(word) :] == word for word in words)


def has_a_word(output):
    return any(completes_a_word(output[: end + 1], WORDS.values()) for end in range(len(output)))


def mixed(llm):
    """Requests with a filter, a grammar, both and neither, in the same steps."""
    wild = replace(FILTERED, temperature=20, top_k=10, top_p=0.99, seed=1, n=2, logit_bias={SPACE_X: 100})
    digits = SamplingParams(seed=2, max_tokens=60, structured_outputs={"regex": "[0-9]{40}"})
    two_digits = replace(digits, allowed_token_ids=[3 + ord("4"), 3 + ord("2"), D, EOS])
    results = llm.generate([f"{nth} " + "word " * nth for nth in range(8)], [wild, digits, two_digits, greedy(60)] * 2)
    for output in results[0].outputs + results[4].outputs:
        assert set(output.token_ids) == {SPACE_C, D, E}
        assert not has_a_word(output.token_ids)
    for first in 1, 5:
        assert re.fullmatch("[0-9]{40}", results[first].outputs[0].text)
        assert re.fullmatch("[42]{40}", results[first + 1].outputs[0].text)
    return token_ids(results)


@pytest.fixture(scope="module")
def llm(wordy):
    with LLM(wordy, device="cpu", **SMALL) as llm:
        yield llm


def test_a_mask_allows_exactly_the_tokens_that_complete_no_word():
    rng = random.Random(0)
    for _ in range(300):
        tokens = [0, 7, 8, 31, 32, 39]
        words = [rng.choices(tokens, k=rng.randint(1, 4)) for _ in range(rng.randint(0, 12))]
        allowed = rng.choice([None, rng.sample(tokens, 4)])
        prompt, output = rng.choices(tokens, k=3), rng.choices(tokens, k=rng.randint(0, 4))
        token_filter = TokenFilter(40, allowed, words)
        ban(mask := token_filter.base_mask(), token_filter.banned_after(array("I", prompt + output), len(prompt)))
        expected = [token for token in allowed or range(40) if not completes_a_word([*output, token], words)]
        assert int.from_bytes(mask.tobytes(), "little") == sum(1 << token for token in expected)


def test_greedy_takes_the_likeliest_token_that_is_left(llm, wordy):
    assert {word: llm.get_tokenizer().encode(word, add_special_tokens=False) for word in WORDS} == WORDS
    bias = {SPACE_C: 2.0, D: 2.0}
    unfiltered, result = llm.generate(
        ["go"] * 2, [replace(FILTERED, logit_bias=bias, bad_words=each) for each in (["x"], list(WORDS))]
    )
    assert has_a_word(unfiltered.outputs[0].token_ids)
    prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
    assert len(output) == 60
    for position, row in enumerate(reference_logprobs(wordy, prompt + output)[len(prompt) - 1 : -1].tolist()):
        left = [token for token in ALLOWED if not completes_a_word([*output[:position], token], WORDS.values())]
        assert output[position] == max((row[token] + bias.get(token, 0), token) for token in left)[1]


def test_the_prompt_does_not_begin_a_bad_word(llm):
    result = llm.generate([5, SPACE_C], greedy(1, bad_words=["cd"], logit_bias={D: 100}))[0]
    assert result.outputs[0].token_ids == [D]


def test_filters_and_grammars_share_steps_and_preemption_changes_no_token(wordy, device):
    settings = SMALL | {"device": device, "dtype": "float32"}
    with LLM(wordy, **settings) as roomy:
        expected = mixed(roomy)
    if device == "cpu":  # A GPU has no pages this small.
        with LLM(
            wordy, **settings | {"kv_cache_memory": "104KiB", "page_size": "4KiB", "max_num_batched_tokens": 16}
        ) as small:
            assert mixed(small) == expected
            assert small.stats().preemptions


@pytest.mark.parametrize(
    ("fields", "output", "rules"),
    [
        ({"allowed_token_ids": [SPACE_C], "bad_words": ["c c c"]}, [SPACE_C] * 2, "allowed_token_ids and bad_words"),
        (
            {"allowed_token_ids": [SPACE_C, EOS], "bad_words": ["c c"], "min_tokens": 2},
            [SPACE_C],
            "allowed_token_ids and bad_words and min_tokens",
        ),
        (
            {"allowed_token_ids": [D], "structured_outputs": {"regex": "[0-9]"}},
            [],
            "allowed_token_ids and the schema or grammar",
        ),
    ],
)
def test_a_request_with_no_token_left_fails_alone(llm, fields, output, rules):
    results = llm.generate(["a", "b"], [SamplingParams(**fields), greedy(20)])
    failed, other = (result.outputs[0] for result in results)
    assert (failed.token_ids, failed.finish_reason) == (output, "error")
    assert failed.stop_reason == f"No token is left to sample at position {len(output)} of the output, under {rules}."
    assert len(other.token_ids) == 20


def test_a_stop_token_is_left_once_min_tokens_is_reached(llm):
    params = SamplingParams(allowed_token_ids=[SPACE_C, EOS], bad_words=["c c c"], min_tokens=2)
    assert token_ids(llm.generate("a", params)) == [[[SPACE_C, SPACE_C, EOS]]]


def test_only_bad_words_need_a_tokenizer(tiny):
    with LLM(tiny, device="cpu") as llm:
        assert token_ids(llm.generate([1], greedy(2, allowed_token_ids=[255]))) == [[[255, 255]]]
        with pytest.raises(InvalidRequestError, match="bad_words needs a tokenizer"):
            llm.generate([1], greedy(bad_words=["a"]))
