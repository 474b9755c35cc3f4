"""Bad requests and settings are refused with their cause."""

import contextlib
import math

import pytest

from tests.support import assert_greedy, greedy
from vattn import LLM, ConfigError, InvalidRequestError, SamplingParams
from vattn.runtime.config import EngineConfig

REALS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]
INTEGERS = ["n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"]
BAD_PARAMS = [
    *((name, value) for name in REALS for value in (math.nan, math.inf, -3, "1", None, True)),
    *((name, value) for name in INTEGERS for value in (math.nan, 1.5, -(2**70), 10**5000, "1", True)),
    *[("top_p", 0), ("top_p", 1.1), ("min_p", 1.1), ("repetition_penalty", 0), ("presence_penalty", 2.1)],
    *[("n", 0), ("n", 10**9), ("max_tokens", 0), ("min_tokens", 17), ("ignore_eos", "no"), ("cache_salt", 5)],
    *[("logit_bias", value) for value in ({1: math.nan}, {1: 101}, {-1: 1}, {"a": 1}, [1])],
    *[("stop", ""), ("stop", [5]), ("stop", 5), ("stop_token_ids", 5), ("stop_token_ids", [-1])],
    *[("bad_words", value) for value in ("word", [""], [5], ["\ud800"])],
    *[("allowed_token_ids", value) for value in (5, [], [-1], [True], [1.0], [2**31])],
]
BAD_REQUESTS = [
    ("", {}, "The prompt is empty"),
    ([], {}, "The prompt is empty"),
    (None, {}, "must be text or a list of token ids"),
    (b"hi", {}, "must be text or a list of token ids"),
    ({"text": "hi"}, {}, "takes prompt or prompt_token_ids"),
    ("a\ud800", {}, "not valid Unicode"),
    *(([5, bad], {}, "The prompt has .* not a token id; they go from 0 to 314") for bad in (315, -1, 2**40, 1.0, "a")),
    ("a", {"logit_bias": {315: 1}}, "logit_bias has 315"),
    ("a", {"stop_token_ids": [315]}, "stop_token_ids has 315"),
    ("a", {"stop_token_ids": range(315), "min_tokens": 1}, "every token is a stop token"),
    ("a", {"allowed_token_ids": [315]}, "allowed_token_ids has 315"),
    ("a", {"allowed_token_ids": [2], "bad_words": ["</s>"]}, "bad_words bans every token that is allowed"),
    ("a", {"allowed_token_ids": [2, 9], "stop_token_ids": [9], "min_tokens": 1}, "that is allowed is a stop token"),
    ("a", {"logprobs": 21}, "logprobs is 21; the most is 20. See --max-logprobs"),
    ("a", {"prompt_logprobs": 21}, "prompt_logprobs is 21"),
    ([5] * 500, {"max_tokens": 13}, "512 tokens, but the prompt has 500 and the output may have 13"),
    ([5] * 512, {"max_tokens": None}, "maximum context length is 512"),
]


def test_a_bad_sampling_value_is_refused_by_name():
    for name, value in BAD_PARAMS:
        with pytest.raises(InvalidRequestError, match=name):
            SamplingParams(**{name: value})


def test_bad_requests_never_reach_the_scheduler_and_another_goes_on(wordy):
    with LLM(wordy, device="cpu", max_model_len=512) as llm, contextlib.closing(llm.stream("a", greedy(300))) as pieces:
        result = next(pieces)
        for prompt, params, cause in BAD_REQUESTS:
            with pytest.raises(InvalidRequestError, match=cause):
                llm.generate(["fine", prompt], [greedy(), SamplingParams(**params)])
            with pytest.raises(InvalidRequestError, match=cause):
                llm.stream(prompt, SamplingParams(**params))
        changed = SamplingParams()
        changed.temperature = math.nan
        for prompts, params, cause in [
            ("a", changed, "temperature"),
            ("a", {"temperature": 0}, "must be a SamplingParams"),
            (["a", "b"], [greedy()], "2 prompts but 1 SamplingParams"),
            (["a", "b", ""], None, "Prompt 2: The prompt is empty"),
            (["a", "b", 5], None, "Prompt 2: A prompt must be text"),
        ]:
            with pytest.raises(InvalidRequestError, match=cause):
                llm.generate(prompts, params)
        for piece in pieces:
            result.add(piece)
        assert llm.stats().finished == {"length": 1}
    assert_greedy(wordy, result)


def test_text_needs_a_tokenizer(wordy):
    with LLM(wordy, device="cpu", skip_tokenizer_init=True, max_model_len=64) as llm:
        for prompt, params in [("a", greedy()), ([5], greedy(stop="a"))]:
            with pytest.raises(InvalidRequestError, match="needs a tokenizer"):
                llm.generate(prompt, params)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("dtype", ["int8", None]),
        ("device", ["gpu", "cuda:x"]),
        ("max_model_len", [1, 2.5, "long", True]),
        ("gpu_memory_utilization", [0, 1.1, math.nan, 10**400]),
        ("kv_cache_memory", [0, -1, "lots", "5 parsecs"]),
        ("enforce_eager", ["maybe"]),
        ("tokenizer", ["", 5]),
    ],
)
def test_a_bad_setting_is_refused_with_its_flag(name, values):
    for value in values:
        with pytest.raises(ConfigError, match=rf"{name} \(--{name.replace('_', '-')}\) must be"):
            EngineConfig("model", **{name: value})


def test_an_unknown_setting_is_refused_with_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean kv_cache_memory"):
        LLM("model", kv_cache_memroy=1)


def test_a_context_that_the_cache_cannot_hold_is_lowered_with_a_notice(tiny, caplog):
    with LLM(tiny, device="cpu", kv_cache_memory="64KiB") as llm:
        assert llm.max_model_len == 128
        assert "lowered from 512 to 128 tokens" in caplog.text
        assert len(llm.generate([[5] * 100], greedy(None))[0].outputs[0].token_ids) == 28


def test_a_context_that_was_asked_for_is_never_lowered(tiny):
    with pytest.raises(ConfigError, match=r"room for 128 tokens.*Raise --kv-cache-memory or lower --max-model-len"):
        LLM(tiny, device="cpu", kv_cache_memory="64KiB", max_model_len=129)
    with pytest.raises(ConfigError, match="has 512 positions"):
        LLM(tiny, device="cpu", max_model_len=513)
