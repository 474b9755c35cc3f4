"""Both routes on a real server, with a random model whose template can think."""

from dataclasses import replace

import anthropic
import pytest

from tests.runtime.api.anthropic.checking import COUNT_TOKENS, MESSAGES, checked, refusal, reply, stream_events
from tests.runtime.api.http.serving import HELLO, KEY, in_thread, save_wordy_llama
from tests.support import SMOLLM2, greedy
from vattn import LLM

CONTEXT = 1024
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"
)
GOOD = {"model": "first", "messages": HELLO, "max_tokens": 8, "temperature": 0}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": SCHEMA}
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = save_wordy_llama(tmp_path_factory.mktemp("wordy"))
    with LLM(model, tokenizer=SMOLLM2, chat_template=TEMPLATE, device="cpu", max_model_len=CONTEXT) as llm:
        yield llm


@pytest.fixture(scope="module")
def site(llm):
    with in_thread(llm, max_body_size="64KiB", max_stop_strings=2, max_waiting_requests=0) as site:
        yield site


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def text_of(message):
    (block,) = message["content"]
    return block["text"]


@both_ways
def test_the_text_is_the_engines_and_ends_at_max_tokens_or_a_stop_sequence(site, llm, stream):
    wanted, body = llm.chat(HELLO, greedy(8))[0].outputs[0].text, GOOD | {"stream": stream}
    message = reply(site, body | {"temperature": 1, "top_k": 1})
    assert (text_of(message), message["stop_reason"], message["usage"]["output_tokens"]) == (wanted, "max_tokens", 8)
    message = reply(site, body | {"stop_sequences": [stop := wanted[8:14]]})
    assert (text_of(message), message["stop_reason"], message["stop_sequence"]) == (wanted[:8], "stop_sequence", stop)


@both_ways
def test_max_tokens_is_a_cap_and_a_full_context_says_so(site, stream):
    body = GOOD | {"messages": [{"role": "user", "content": " a" * (CONTEXT - 30)}], "stream": stream}
    message = reply(site, body | {"max_tokens": 32000})
    assert (message["stop_reason"], sum(message["usage"].values())) == ("model_context_window_exceeded", CONTEXT)
    assert reply(site, body | {"max_tokens": message["usage"]["output_tokens"]})["stop_reason"] == "max_tokens"
    assert refusal(site, MESSAGES, body | {"system": " a" * 30}).startswith("prompt is too long")


@both_ways
def test_max_tokens_0_fills_the_cache_and_input_tokens_leaves_cached_ones_out(site, stream):
    body = GOOD | {"system": "Be brief. " * 50, "stream": stream, "cache_salt": str(stream)}
    total = checked(site.send(COUNT_TOKENS, body)[1], anthropic.types.MessageTokensCount)["input_tokens"]
    first, second = reply(site, body | {"max_tokens": 0}), reply(site, body)["usage"]
    assert (first["content"], first["stop_reason"]) == ([], "max_tokens")
    assert {name: count for name, count in first["usage"].items() if count} == {"input_tokens": total}
    assert second["input_tokens"] == total - second["cache_read_input_tokens"] < 10


@both_ways
def test_thinking_comes_as_a_block_that_can_be_sent_back(site, stream):
    body = GOOD | {"stream": stream}
    (block,) = reply(site, body | {"thinking": {"type": "enabled", "budget_tokens": 1024}})["content"]
    assert all(block[name] for name in ("thinking", "signature"))
    assert text_of(reply(site, body | {"thinking": {"type": "disabled"}}))

    def count(*content):
        messages = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
        return site.ok(COUNT_TOKENS, {"messages": messages})["input_tokens"]

    assert count(block) > count() + 4


@both_ways
def test_a_forced_tool_call_is_complete_only_if_it_has_the_tokens(site, stream):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    body = GOOD | {"stream": stream, "max_tokens": 99, "tools": [WEATHER], "tool_choice": choice}
    message = reply(site, body)
    (block,) = message["content"]
    assert (message["stop_reason"], block["name"], block["input"]) == ("tool_use", "weather", {"city": "Paris"})
    cut = reply(site, body | {"max_tokens": message["usage"]["output_tokens"] - 3})
    (block,) = cut["content"]
    assert cut["stop_reason"] == "max_tokens"
    assert block["partial_json"] == '{"city": "Paris"' if stream else block["type"] == "text"


@both_ways
def test_structured_output_continues_a_prefill(site, stream):
    format = {"type": "json_schema", "schema": SCHEMA | {"additionalProperties": False}}
    body = GOOD | {"stream": stream, "max_tokens": 40}
    message = reply(site, body | {"output_config": {"format": format}})
    assert (text_of(message).strip(), message["stop_reason"]) == ('{"city": "Paris"}', "end_turn")
    prefill = {"messages": [*HELLO, {"role": "assistant", "content": '{"city": "Pa'}], "output_format": format}
    assert text_of(reply(site, body | prefill)) == 'ris"}'


def test_what_claude_code_adds_is_taken_without_complaint(site, caplog):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    body = GOOD | user({"type": "text", "text": "Hi"} | cached) | cached | {"stream": True, "tools": [WEATHER | cached]}
    body |= {"metadata": {"user_id": "me"}, "context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}
    body |= {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": "high"}}
    headers = {"anthropic-beta": "interleaved-thinking-2025-05-14", "anthropic-version": "2023-06-01"}
    reply(site, body, MESSAGES + "?beta=true", **headers)
    site.ok(COUNT_TOKENS + "?beta=true", body, **headers)
    assert not caplog.text
    reply(site, GOOD | {"unheard_of_in_messages": 1})


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT, USE = {"type": "tool_result", "tool_use_id": "1"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}


@pytest.mark.parametrize("path", [MESSAGES, COUNT_TOKENS])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (user(IMAGE), "this engine takes only text"),
        (user({"type": "document"}), "'document'"),
        (user(RESULT | {"content": [USE]}), "messages[0].content[0].content[0] has the type 'tool_use'"),
        (user(USE), "'tool_use', which is not supported there"),
        (user(RESULT | {"is_error": "yes"}), "is_error must be true or false"),
        (user({"type": "text", "text": "\ud800"}), "content[0].text is not valid Unicode"),
        (user("Hi"), "content[0] must be a JSON object"),
        ({"messages": [*HELLO, {"role": "assistant", "content": [USE]}]}, "Add a user message with its tool_result"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role must be"),
        ({"messages": [], "system": "Hi"}, "at least one message"),
        ({"messages": None}, "messages is required"),
        ({"system": 1}, "system must be text or a list"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema must be"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice needs a name"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"thinking": {"type": "on"}}, "thinking.type must be"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema is required"),
    ],
)
def test_a_refusal_names_its_cause_before_any_stream(site, path, change, cause):
    assert cause in refusal(site, path, GOOD | change | {"stream": True})


def test_every_failure_has_anthropics_shape(site, llm):
    for path in (MESSAGES, COUNT_TOKENS):
        assert "not valid JSON" in refusal(site, path, b"{")
        assert "--max-json-depth" in refusal(site, path, b"[" * 200 + b"]" * 200)
        refusal(replace(site, key=None), path, GOOD, status=401, kind="authentication_error")
        assert "first" in refusal(site, path, GOOD | {"model": "claude"}, status=404, kind="not_found_error")
        refusal(site, path, status=405)
        assert "--max-body-size" in refusal(site, path, b"", status=413, **{"content-length": "70000"})
    refusal(site, MESSAGES + "/batches", {}, status=404, kind="not_found_error")
    assert "max_tokens is required" in refusal(site, MESSAGES, {"messages": HELLO})
    assert "stop_sequences must be a list" in refusal(site, MESSAGES, GOOD | {"stop_sequences": "a"})
    assert "--max-stop-strings" in refusal(site, MESSAGES, GOOD | {"stop_sequences": [*"abc"]})
    assert "--max-stop-length" in refusal(site, MESSAGES, GOOD | {"stop_sequences": ["a" * 50_000]})
    with site.gate.enter() as count_requests:
        count_requests([llm._frontend.prepare("Hi", greedy(1, n=llm._frontend.engine.limits.max_num_seqs))])
        refusal(site, MESSAGES, GOOD, status=429, kind="rate_limit_error")


def test_either_header_may_carry_the_key(site):
    for bearer, header in [(None, KEY), ("another", KEY), (KEY, "another")]:
        reply(replace(site, key=bearer), GOOD, **{"x-api-key": header})
    with replace(site, key="wrong").anthropic() as client, pytest.raises(anthropic.AuthenticationError):
        client.messages.count_tokens(model="first", messages=HELLO)


@both_ways
@pytest.mark.parametrize(
    ("reason", "status", "kind"), [("abort", 503, "overloaded_error"), ("error", 500, "api_error")]
)
def test_a_reply_that_the_server_ends_is_an_error(site, llm, monkeypatch, stream, reason, status, kind):
    submit = llm._frontend.engine.submit

    def submit_and_end_after_three_tokens(submitted):
        (request,) = submitted
        notify, request.streaming = request.notify, True

        def notify_and_end():
            notify()
            if len(request.tokens) == request.prompt_length + 3:
                llm._frontend.engine.finish([request], reason)

        request.notify = notify_and_end
        submit(submitted)

    monkeypatch.setattr(llm._frontend.engine, "submit", submit_and_end_after_three_tokens)
    body = GOOD | {"max_tokens": CONTEXT, "stream": stream}
    if stream:
        *events, last = stream_events(site.send(MESSAGES, body)[1].decode())
        assert {event["type"] for event in events} == {"message_start", "content_block_start", "content_block_delta"}
        assert last["error"]["type"] == kind
        with site.anthropic() as client, pytest.raises(anthropic.APIStatusError, match=kind):
            list(client.messages.create(model="first", messages=HELLO, max_tokens=CONTEXT, stream=True))
    else:
        refusal(site, MESSAGES, body, status=status, kind=kind)
