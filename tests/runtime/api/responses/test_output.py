"""The items and events that a reply becomes, however its tokens are grouped."""

import json

import pytest

from tests.runtime.api.responses.support import PATH, WEATHER, checked_events, respond, summary
from vattn.runtime.errors import EngineError

THOUGHT = "<think>It may rain.</think>"
PARIS = '{"city": "Paris"}'
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "x+y"}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def tool_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@both_ways
@pytest.mark.parametrize("most_tokens", [1, 8, 40])
def test_reasoning_text_and_tool_calls_become_items(site, script, stream, most_tokens):
    script.reply, script.most_tokens = f"{THOUGHT}I will look.\n" + 2 * tool_call("weather", PARIS), most_tokens
    response = respond(site, stream, input="Hi", tools=[WEATHER], metadata={"a": "b"})
    assert summary(response) == [
        ("reasoning", "completed", "It may rain."),
        ("message", "completed", "I will look."),
        *2 * [("function_call", "completed", PARIS)],
    ]
    assert (response["status"], response["tools"], response["metadata"]) == ("completed", [WEATHER], {"a": "b"})
    assert response["usage"]["output_tokens"] == len(script.tokens(script.reply)) + 1
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(script.tokens(THOUGHT))


def test_text_after_a_tool_call_does_not_cut_into_its_arguments(site, script):
    script.reply, script.most_tokens = tool_call("weather", PARIS) + "That is all.", 25
    for _ in range(12):
        response = respond(site, True, input="Hi", tools=[WEATHER])
        assert ("function_call", "completed", PARIS) in summary(response)
        assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 0


@both_ways
def test_a_reply_that_is_cut_off_anywhere_is_incomplete_and_has_no_complete_tool_call(site, script, stream):
    script.reply = THOUGHT + tool_call("weather", PARIS)
    seen = set()
    for limit in range(1, len(script.tokens(script.reply)), 2):
        response = respond(site, stream, input="Hi", tools=[WEATHER], max_output_tokens=limit)
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        seen |= {item[:2] for item in summary(response)}
    assert ("reasoning", "incomplete") in seen
    assert not seen & {("function_call", "completed"), ("message", "completed")}
    assert (("function_call", "incomplete") in seen) == stream


def test_a_tool_call_that_turns_out_broken_is_not_complete(site, script):
    script.reply, script.most_tokens = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"} and so on', 1
    assert summary(respond(site, True, input="Hi", tools=[WEATHER]))[0][:2] == ("function_call", "incomplete")


@both_ways
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_custom_tool_gets_plain_text(site, script, stream, ensure_ascii):
    text = '*** "é"\n\\n 😀\t}'
    script.reply, script.most_tokens = tool_call("patch", json.dumps({"input": text}, ensure_ascii=ensure_ascii)), 1
    assert summary(respond(site, stream, input="Hi", tools=[PATCH])) == [("custom_tool_call", "completed", text)]
    assert "x+y" in script.prompts[-1]


def test_a_custom_tools_text_streams_and_is_withheld_if_it_is_cut_off(site, script):
    script.reply, script.most_tokens = tool_call("patch", json.dumps({"input": "one two three " * 9})), 1
    body = {"input": "Hi", "tools": [PATCH], "stream": True, "max_output_tokens": 40}
    events = checked_events(site.send(PATH, body)[1])
    assert "".join(event.get("delta", "") for event in events).startswith("one two three")
    assert summary(events[-1]["response"]) == [("custom_tool_call", "incomplete", "")]


def test_a_tool_in_a_namespace_is_called_and_sent_back_by_both_names(site, script):
    tools = [{"type": "namespace", "name": "sky", "description": "All about the sky.", "tools": [WEATHER]}]
    script.reply = tool_call("sky.weather", PARIS)
    (item,) = respond(site, True, input="Hi", tools=tools)["output"]
    assert (item["namespace"], item["name"]) == ("sky", "weather")
    respond(site, input=[item], tools=tools)
    assert "All about the sky." in script.prompts[-1]
    assert script.reply in script.prompts[-1]


@both_ways
def test_an_empty_reply_is_an_empty_message(site, script, stream):
    script.reply = ""
    assert summary(respond(site, stream, input="Hi")) == [("message", "completed", "")]


def test_a_failure_in_a_stream_ends_it_with_numbered_events_and_nothing_complete(site, script):
    script.reply, script.error = tool_call("weather", PARIS)[:-20], EngineError("The worker has died.")
    body = {"input": "Hi", "tools": [WEATHER], "metadata": {"status": '"output":['}}
    *earlier, error, failed = checked_events(site.send(PATH, body | {"stream": True})[1])
    assert (error["type"], failed["response"]["tools"]) == ("error", [WEATHER])
    assert failed["response"]["error"] == {"code": "server_error", "message": "The worker has died."}
    assert not any(event["type"].endswith(".done") for event in earlier)
    site.refusal(f"{PATH}/{failed['response']['id']}", status=404)
    assert site.refusal(PATH, body, status=503) == "The worker has died."
