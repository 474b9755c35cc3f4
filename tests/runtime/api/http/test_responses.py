"""What well-formed requests get back."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.runtime.api.http.serving import HELLO, in_thread
from tests.support import greedy
from vattn import LLM, Logprob, SamplingParams, __version__
from vattn.protos.worker_pb2 import Logprobs
from vattn.runtime.api.calls.json_parts import json_array
from vattn.runtime.api.openai.logprobs import LogprobWriter, prompt_logprobs_json
from vattn.runtime.outputs import PromptScores
from vattn.runtime.scored_tokens import ScoredTokens

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
texts = st.text("ab é🙂\n\u2028", min_size=1, max_size=8)
id_lists = st.lists(st.integers(0, 49151), min_size=1, max_size=5)


def parsed(parts):
    return json.loads("".join(parts))


def joined(chunks):
    """A completion stream's choices, put together."""
    choices = {}
    for chunk in chunks:
        (new,) = chunk["choices"]
        if (old := choices.setdefault(new["index"], new)) is not new:
            assert old["finish_reason"] is None
            for name in new["logprobs"] or ():
                new["logprobs"][name][:0] = old["logprobs"][name]
            old.update(new, text=old["text"] + new["text"], token_ids=old["token_ids"] + new["token_ids"])
    return [choices[index] for index in sorted(choices)]


@settings(max_examples=40)
@given(
    prompt=texts | id_lists | st.lists(texts, min_size=1, max_size=3) | st.lists(id_lists, min_size=1, max_size=3),
    options=st.fixed_dictionaries(
        {"seed": st.integers(0, 99), "max_tokens": st.integers(1, 6), "return_token_ids": st.just(True)},
        optional={"n": st.integers(1, 3), "echo": st.booleans(), "logprobs": st.integers(0, 3), "stop": st.just("e")},
    ),
)
def test_a_stream_adds_up_to_the_whole_reply(site, prompt, options):
    body = {"prompt": prompt, **options}
    whole = site.ok(COMPLETIONS, body)
    *chunks, last = site.ok(COMPLETIONS, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], whole["usage"]["total_tokens"])
    assert whole["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in whole["choices"])
    for streamed, choice in zip(joined(chunks), whole["choices"], strict=True):
        got, wanted = streamed.pop("logprobs"), choice.pop("logprobs")
        assert streamed == choice
        assert (got is None) == (wanted is None) == ("logprobs" not in options)
        if wanted:
            assert (got["tokens"], got["text_offset"]) == (wanted["tokens"], wanted["text_offset"])
            assert got["token_logprobs"] == pytest.approx(wanted["token_logprobs"], abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 5, "n": 2},
        {"top_p": 0.01, "min_p": 0.5},
        {"logit_bias": {"2": 100}, "min_tokens": 3},
        {"allowed_token_ids": [500, 501]},
        {"logit_bias": {"2": 100}, "bad_words": ["<|im_end|>"]},
        {"logit_bias": {"2": 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"logit_bias": {"500": 100}, "stop_token_ids": [500], "include_stop_str_in_output": True},
        {"logit_bias": {"500": 13}, "repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 1},
    ],
)
def test_sampling_fields_mean_what_they_do_in_python(site, llm, options):
    options = options | {"seed": 3, "max_tokens": 8}
    results = llm.generate(["One", "Two"], SamplingParams(**options)) + llm.chat(HELLO, SamplingParams(**options))
    choices = site.ok(COMPLETIONS, {"prompt": ["One", "Two"], **options})["choices"]
    assert [choice["index"] for choice in choices] == list(range(len(choices)))
    choices += site.ok(CHAT, {"messages": HELLO, **options})["choices"]
    got = [
        (c["text"] if "text" in c else c["message"]["content"], c["finish_reason"], c["stop_reason"]) for c in choices
    ]
    assert got == [(o.text, o.finish_reason, o.stop_reason) for result in results for o in result.outputs]


def test_replies_pass_the_official_clients_types(site):
    chat = {"model": "second", "messages": HELLO, "max_tokens": 3, "n": 2, "logprobs": True, "top_logprobs": 1}
    assert ChatCompletion.model_validate(site.ok(CHAT, chat), strict=True).model == "first"
    chunks = [ChatCompletionChunk.model_validate(each, strict=True) for each in site.ok(CHAT, chat | {"stream": True})]
    assert sorted(chunk.choices[0].index for chunk in chunks if chunk.choices[0].delta.role) == [0, 1]
    assert len({chunk.id for chunk in chunks}) == 1
    reply = Completion.model_validate(site.ok(COMPLETIONS, {"prompt": "Hi", "ignore_eos": True}), strict=True)
    assert reply.usage.completion_tokens == 16


def test_max_completion_tokens_wins_over_max_tokens(site):
    body = {"messages": HELLO, "max_tokens": 9, "max_completion_tokens": 2, "ignore_eos": True}
    assert site.ok(CHAT, body)["usage"]["completion_tokens"] == 2


def test_echo_with_no_new_tokens_scores_the_prompt(site):
    reply = site.ok(COMPLETIONS, {"prompt": "Score me", "max_tokens": 0, "echo": True, "logprobs": 0})
    (choice,) = reply["choices"]
    assert (choice["text"], "".join(choice["logprobs"]["tokens"])) == ("Score me", "Score me")
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 0)


def test_prompt_logprobs_come_in_vllms_form(site, llm):
    (result,) = llm.chat(HELLO, greedy(1, prompt_logprobs=1))
    body = {"max_tokens": 1, "prompt_logprobs": 1}
    completion = site.ok(COMPLETIONS, body | {"prompt": result.prompt_token_ids})["choices"][0]
    for reply in (completion, site.ok(CHAT, body | {"messages": HELLO})):
        first, *rest = reply["prompt_logprobs"]
        assert first is None
        assert [list(map(int, each)) for each in rest] == [list(each) for each in result.prompt_logprobs[1:]]


def test_usage_can_come_with_every_chunk(site):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "Hi", "stream": True, "stream_options": options, "return_token_ids": True}
    count = 0
    for chunk in site.ok(COMPLETIONS, body):
        count += sum(len(choice["token_ids"]) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == count


def test_truncation_keeps_the_end_of_the_prompt(site):
    tokens = site.ok("/tokenize", {"prompt": "One two three four"})["tokens"]
    body = {"prompt": ["One two three four", tokens], "truncate_prompt_tokens": 2, "return_token_ids": True}
    assert [choice["prompt_token_ids"] for choice in site.ok(COMPLETIONS, body)["choices"]] == [tokens[-2:]] * 2


def test_cached_tokens_follow_the_salt_and_the_reset(site):
    def cached(**more):
        usage = site.ok(COMPLETIONS, {"prompt": list(range(700, 800)), "max_tokens": 1, **more})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt=salt) for salt in "aaba"] == [0, 99, 0, 99]
    site.ok("/reset_prefix_cache", b"")
    assert cached(cache_salt="a") == 0


def test_requests_with_one_id_stay_apart(site):
    def ask(token):
        body = {"prompt": "Hi", "logit_bias": {token: 100}, "max_tokens": 50, "return_token_ids": True}
        reply = site.ok(COMPLETIONS, body | {"request_id": "same"} if token % 2 else body, **{"x-request-id": "same"})
        return reply["id"], reply["choices"][0]["token_ids"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(100, 108))) == [("cmpl-same", [token] * 50) for token in range(100, 108)]


@settings(max_examples=30)
@given(texts | st.just(""))
def test_tokenize_and_detokenize_undo_each_other(site, text):
    reply = site.ok("/tokenize", {"prompt": text, "messages": None, "return_token_strs": True})
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert site.ok("/detokenize", {"tokens": reply["tokens"]}) == {"prompt": text}


def test_tokenize_applies_the_chat_template(site, llm):
    assert site.ok("/tokenize", {"messages": HELLO})["tokens"] == llm.chat(HELLO, greedy(1))[0].prompt_token_ids


def test_the_bytes_of_tokens_that_split_a_character_add_up_to_it(llm):
    tokenizer, text = llm._frontend.tokenizer, "a 🦜 ᚠ\u00ad\u00a0\u0800"
    ids = tokenizer.encode(text)
    content = parsed(LogprobWriter(0, tokenizer).for_chat(ids, [{token: Logprob(-1, 1)} for token in ids]))["content"]
    assert any("\ufffd" in each["token"] for each in content)
    assert bytes(byte for each in content for byte in each["bytes"]) == text.encode()


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_a_logprob_that_json_cannot_hold_becomes_openais_least(value):
    scored, writer = [{7: Logprob(value, 1)}], LogprobWriter(1, None)
    assert parsed(writer.for_completion([7], scored, [0])["top_logprobs"]) == {"token_id:7": -9999}
    assert parsed(writer.for_completion([7], scored, [0])["token_logprobs"]) == -9999
    assert parsed(writer.for_chat([7], scored))["content"][0]["logprob"] == -9999
    assert parsed(prompt_logprobs_json(scored))[0]["7"]["logprob"] == -9999


def test_a_model_with_no_tokenizer_answers_in_token_ids(tiny):
    with LLM(tiny, device="cpu") as llm, in_thread(llm) as site:
        body = {"prompt": [1, 2, 3], "temperature": 0, "max_tokens": None, "ignore_eos": True, "logprobs": 0}
        (choice,) = site.ok(COMPLETIONS, body)["choices"]
        assert choice["token_ids"] == llm.generate([1, 2, 3], greedy(509))[0].outputs[0].token_ids
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        assert "needs a tokenizer" in site.refusal(CHAT, {"messages": HELLO})


def test_a_model_is_found_by_a_name_with_slashes(llm):
    names = ["org/model", "/models/é 1"]
    with in_thread(llm, names) as site, site.openai() as client:
        assert [client.models.retrieve(name) for name in names] == client.models.list().data
        assert site.ok("/v1/models/org/model")["id"] == "org/model"
        assert site.ok("/v1/models/") == site.ok("/v1/models")
        assert "'org' does not exist" in site.refusal("/v1/models/org", status=404)


def test_reasoning_effort_reaches_the_template(wordy):
    with (
        LLM(wordy, device="cpu", chat_template="{{ messages[0].content }} {{ reasoning_effort }}") as llm,
        in_thread(llm) as site,
    ):
        body = {"messages": HELLO, "max_tokens": 1, "reasoning_effort": "high", "return_token_ids": True}
        assert llm.get_tokenizer().decode(site.ok(CHAT, body)["prompt_token_ids"]) == "Hello high"


def test_the_version_is_the_packages(site):
    assert site.ok("/version") == {"version": __version__}


@pytest.mark.parametrize("as_ids", [False, True])
def test_text_offsets_count_a_split_emoji_once(site, as_ids):
    body = {"prompt": "a🦜 b", "echo": True, "logprobs": 0, "max_tokens": 1, "return_tokens_as_token_ids": as_ids}
    (choice,) = site.ok(COMPLETIONS, body)["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1, 2, 4]


def test_what_agents_send_is_accepted_and_priority_reaches_the_engine(site, llm, monkeypatch):
    engine, submitted = llm._frontend.engine, []
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda requests: submitted.extend(requests) or submit(requests))
    extras = {"reasoning_effort": "low", "store": True, "verbosity": "low", "priority": -5, "unheard_of": 1}
    site.ok(CHAT, {"messages": HELLO, "max_tokens": 1, **extras})
    assert [request.params.priority for request in submitted] == [-5]


@pytest.mark.parametrize(("top", "computed"), [(0, 0), (3, 3), (2, 5)])
def test_an_echo_written_from_arrays_has_what_an_output_with_those_scores_would_have(llm, top, computed):
    ids, scored = [9, 5, 6, 7, 8], ScoredTokens()
    likeliest, values = [6, 130, 131, 20, 21][:computed], [-1, -2, -3, -4, -math.inf][:computed]
    for token, rank, value in [(5, 40, -math.inf), (6, 1, -1), (7, 9, -8.5)]:  # The request failed before the last.
        scored.extend(Logprobs(ranks=[rank], token_ids=[token, *likeliest], values=[value, *values]))
    writer = LogprobWriter(top, llm._frontend.tokenizer)
    echo = writer.for_echo(ids, scored, range(5))
    output = writer.for_completion(ids[1:4], list(PromptScores(scored))[1:], range(1, 4))
    for name in ("token_logprobs", "top_logprobs"):
        assert parsed(json_array([echo[name]])) == [None, *parsed(json_array([output[name]])), None]
