"""Bad requests, clients that hang up, and an engine that cannot answer."""

from dataclasses import replace

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.runtime.api.http.serving import ENDLESS, HELLO, events, in_thread, strict_json
from tests.support import SMOLLM2, wait_until
from vattn import LLM
from vattn.runtime.api.openai.fields import UNSUPPORTED
from vattn.runtime.api.routes import ROUTES

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "NaN is not a JSON number"),
        (b'{"prompt": "Hi", "temperature": 1e999}', "temperature must be"),
        pytest.param(b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON", id="long number"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        (b"[]", "must be a JSON object"),
        (rb'{"prompt": "\ud800"}', "lone surrogate"),
        (rb'{"prompt": "Hi", "request_id": "\ud800"}', "lone surrogate"),
    ],
)
def test_broken_json_is_refused(site, data, cause):
    assert cause in site.refusal(COMPLETIONS, data)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt is required"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": "", "add_special_tokens": False}, "empty"),
        (COMPLETIONS, {"prompt": ["Hi", [49152]]}, "Prompt 1: The prompt has 49152"),
        (COMPLETIONS, {"prompt": {"text": "Hi"}}, "must be text or a list"),
        (COMPLETIONS, {"prompt": [1, True]}, "True, which is not a token id"),
        (COMPLETIONS, {"prompt": [5] * 20 + [False]}, "False, which is not a token id"),
        (COMPLETIONS, {"prompt": [5] * 32768, "echo": True, "max_tokens": 0}, "It may have at most 32767"),
        (COMPLETIONS, {"truncate_prompt_tokens": 0}, "or -1 for as many as fit"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens must be"),
        (COMPLETIONS, {"logprobs": True}, "logprobs must be a whole number"),
        (COMPLETIONS, {"logprobs": 21}, "--max-logprobs"),
        (COMPLETIONS, {"best_of": 3}, "best_of is not supported"),
        (COMPLETIONS, {"suffix": "end"}, "suffix is not supported"),
        (COMPLETIONS, {"max_completion_tokens": 2}, "max_completion_tokens is not supported"),
        (COMPLETIONS, {"temperature": "1"}, "temperature must be a number from 0 to 1e+06, not '1'."),
        (COMPLETIONS, {"priority": 0.5}, "priority must be a whole number"),
        (COMPLETIONS, {"echo": 1}, "echo must be true or false, not 1."),
        (COMPLETIONS, {"cache_salt": [1]}, "cache_salt must be text, not [1]."),
        (COMPLETIONS, {"stream_options": []}, "stream_options must be a JSON object, not []."),
        (COMPLETIONS, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage must be true or false"),
        (CHAT, {"messages": None}, "messages is required."),
        (CHAT, {"chat_template_kwargs": []}, "chat_template_kwargs must be a JSON object, not []."),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "schema is not supported"),
        (CHAT, {"web_search_options": {}}, "web_search_options is not supported"),
        (CHAT, {"messages": []}, "at least one message"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a"}]}]}, "only text"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0] must be"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"response_format": {"type": "yaml"}}, "must be text, json_object or json_schema"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}}, "response_format needs"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, "be enforced"),
        (CHAT, {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "not both"),
        (CHAT, {"structured_outputs": {"json": {"title": "x" * 2**20}}}, "the most is 1048576"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex is not supported"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
    ],
)
def test_a_refusal_names_its_cause_before_any_stream(site, path, change, cause, stream):
    assert cause in site.refusal(path, GOOD[path] | change | {"stream": stream})


def test_fields_that_ask_for_nothing_are_accepted(site):
    harmless = {name: values[0] if values else None for name, values in UNSUPPORTED.items()}
    for path in (COMPLETIONS, CHAT):
        site.ok(path, harmless | GOOD[path] | {"user": "me", "seed": None, "unheard_of": None})


SCHEMAS = {path: route.body.model_json_schema() for path, route in ROUTES.items()}
VALIDATORS = {path: jsonschema.Draft202012Validator(schema) for path, schema in SCHEMAS.items()}
FIELDS = sorted({name for schema in SCHEMAS.values() for name in schema["properties"]})
words = st.sampled_from(["", "1", "user", "text", "role", "content", "type", "\ud800", "é"])
numbers = st.sampled_from([-1, 0, 1, 2, 0.5, 2**31, 10**400, -1e308])
values = st.recursive(
    st.none() | st.booleans() | numbers | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=max(settings().max_examples, 400))
@given(st.sampled_from(list(GOOD)), st.dictionaries(st.sampled_from(FIELDS), values, min_size=1, max_size=2))
def test_any_json_gets_an_answer_or_a_refusal(site, path, change):
    assume(change.get("max_tokens", 1) is not None)  # That would generate a whole context.
    status, data = site.send(path, GOOD[path] | change)
    assert status in (200, 400, 404), data
    assert status != 200 or VALIDATORS[path].is_valid(GOOD[path] | change)
    for reply in events(data) if data.startswith(b"data:") else [strict_json(data)]:
        assert ("error" in reply) == (status != 200)
        str(reply.get("error", {}).get("message")).encode()  # no lone surrogate


def test_truncating_to_minus_one_leaves_room_for_the_output(tiny):
    with LLM(tiny, device="cpu", max_model_len="0.02k") as llm, in_thread(llm) as site:
        for length, max_tokens, kept in [(50, 5, 15), (50, None, 19), (8, 5, 8)]:
            body = {"prompt": [*range(length)], "max_tokens": max_tokens, "truncate_prompt_tokens": -1}
            assert site.ok(COMPLETIONS, body)["choices"][0]["prompt_token_ids"] == body["prompt"][-kept:]


def test_max_tokens_over_the_context_is_a_cap_in_a_chat_and_refused_in_a_completion(wordy_model):
    with LLM(wordy_model, tokenizer=SMOLLM2, device="cpu", max_model_len=48) as llm, in_thread(llm) as site:
        for name in ("max_tokens", "max_completion_tokens"):
            response = site.ok(CHAT, {"messages": HELLO, name: 32000, "ignore_eos": True})
            assert (response["usage"]["total_tokens"], response["choices"][0]["finish_reason"]) == (48, "length")
        assert "maximum context length" in site.refusal(COMPLETIONS, {"prompt": "Hi", "max_tokens": 32000})


def test_the_key_guards_all_but_health(site):
    reads = ["/v1/models", "/v1/models/first", "/version", "/metrics", "/status", "/is_sleeping"]
    for stranger in (replace(site, key=None), replace(site, key="wrong"), replace(site, key="é")):
        stranger.ok("/health")
        stranger.ok("/ping")
        stranger.ok("/ping", b"")
        for path in reads:
            assert "API key" in stranger.refusal(path, status=401)
        for path in [*GOOD, "/reset_prefix_cache", "/sleep", "/wake_up"]:
            assert "API key" in stranger.refusal(path, GOOD.get(path, b""), status=401)


def test_unknown_routes_get_openais_errors_too(site):
    assert "/v1/audio/speech" in site.refusal("/v1/audio/speech", {}, status=404)
    assert "GET" in site.refusal(COMPLETIONS, status=405)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_every_choice(site, stream):
    with site.aborting(4), site.open(COMPLETIONS, ENDLESS | {"prompt": ["a", "b"], "n": 2, "stream": stream}):
        wait_until(lambda: site.metric("num_requests_running") == 4)


def test_hanging_up_inside_the_body_logs_no_error(site, caplog):
    with site.open(COMPLETIONS, b'{"prompt"', **{"content-length": "100"}):
        site.ok("/health")
    site.ok(COMPLETIONS, GOOD[COMPLETIONS])
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_sleeping_engine_refuses_until_it_is_woken(site):
    body = GOOD[COMPLETIONS] | {"temperature": 0}
    before = site.ok(COMPLETIONS, body)["choices"]
    assert "level must be" in site.refusal("/sleep?level=3", b"")
    site.ok("/sleep?level=1", b"")
    try:
        assert site.ok("/is_sleeping") == {"is_sleeping": True}
        assert "asleep" in site.refusal(COMPLETIONS, body | {"stream": True}, status=503)
        site.ok("/health")
    finally:
        site.ok("/wake_up", b"")
    assert site.ok("/is_sleeping") == {"is_sleeping": False}
    assert site.ok(COMPLETIONS, body)["choices"] == before


def test_an_engine_that_stops_says_so_in_streams_replies_and_health(wordy_model):
    with LLM(wordy_model, tokenizer=SMOLLM2, device="cpu") as llm, in_thread(llm) as site:
        with site.open(COMPLETIONS, ENDLESS | {"stream": True}) as connection:
            response = connection.getresponse()
            llm.close()
            assert "closed" in events(response.read())[-1]["error"]["message"]
        assert "closed" in site.refusal("/health", status=503)
        assert "closed" in site.refusal(CHAT, GOOD[CHAT] | {"stream": True}, status=503)


def test_the_schema_has_every_route_and_the_fields_that_are_read(site):
    document = site.ok("/openapi.json")
    paths = document["paths"]
    assert {*GOOD, "/health/live", "/status", "/sleep"} <= paths.keys()
    assert ("security" in paths["/health"]["get"], "security" in paths["/metrics"]["get"]) == (False, True)
    for path, body in GOOD.items():
        schema = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        jsonschema.validate(body, schema | {"components": document["components"]})
        for example in SCHEMAS[path]["examples"]:
            site.ok(path, example)
    top_p = SCHEMAS[CHAT]["properties"]["top_p"]["anyOf"][0]
    assert top_p == {"title": "Top P", "type": "number", "exclusiveMinimum": 0, "maximum": 1, "default": 1}
    assert not VALIDATORS[CHAT].is_valid(GOOD[CHAT] | {"prompt": "Hi"})


def test_an_errors_code_comes_from_its_cause_and_not_from_its_words(site):
    def code(change):
        return strict_json(site.send(COMPLETIONS, GOOD[COMPLETIONS] | change)[1])["error"]["code"]

    assert code({"prompt": ["Hi", [5] * 32768]}) == "context_length_exceeded"
    assert code({"temperature": "maximum context length"}) is None
