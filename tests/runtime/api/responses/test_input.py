"""What a request becomes, and what is refused."""

import json

import pytest

from tests.runtime.api.responses.support import CITY, PATH, WEATHER, respond, summary

CALL = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Paris"}'}
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "Snow"}
NO_THINKING = {"reasoning": {"effort": "none"}}


def message(role, text, kind="input_text"):
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def test_a_coding_agents_request_gives_the_prompt_of_the_same_chat(site, script, caplog):
    reasoning = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    items = [message("developer", "Use tools."), message("user", "Weather?"), reasoning | {"encrypted_content": None}]
    items += [message("assistant", "I will look.", "output_text"), CALL, CALL | {"call_id": "c2"}, RESULT]
    items += [RESULT | {"call_id": "c2", "output": [{"type": "input_text", "text": "Sun"}]}]
    items += [
        {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
        {"role": "assistant", "content": "Both."},
    ]
    items += [{"role": "user", "content": "Thanks"}]
    options = {"include": ["reasoning.encrypted_content"], "store": False, "text": {"verbosity": "low"}}
    options |= {"reasoning": {"effort": "none", "summary": "auto"}, "prompt_cache_key": "k", "client_metadata": {}}
    offline_search = {"type": "web_search", "external_web_access": False}
    respond(site, True, instructions="Be brief.", input=items, tools=[WEATHER, offline_search], **options)
    assert "unknown request field" not in caplog.text

    function = {"name": "weather", "arguments": CALL["arguments"]}
    tool_calls = [{"id": each, "function": function} for each in ("c1", "c2")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Use tools."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "I will look.", "reasoning": "Hm.", "tool_calls": tool_calls},
        {"role": "tool", "tool_call_id": "c1", "content": "Snow"},
        {"role": "tool", "tool_call_id": "c2", "content": "Sun"},
        {"role": "assistant", "content": "Both."},
        {"role": "user", "content": "Thanks"},
    ]
    tools = [{"type": "function", "function": {key: WEATHER[key] for key in ("name", "description", "parameters")}}]
    site.ok("/v1/chat/completions", {"messages": messages, "tools": tools, "reasoning_effort": "none"})
    assert script.prompts[0] == script.prompts[1]
    assert "<think>Hm.</think>I will look." in script.prompts[0]
    assert script.prompts[0].endswith("<think></think>")


@pytest.mark.parametrize("kind", ["image", "file", "audio"])
def test_a_tools_output_that_is_not_text_does_not_end_the_conversation(site, script, kind):
    output = [{"type": "input_text", "text": "Here:"}, {"type": f"input_{kind}", "file_id": "file_1"}]
    respond(site, input=[message("user", "Hi"), CALL, RESULT | {"output": output}])
    assert f"Here:\n[The tool returned {kind} content, which you cannot see." in script.prompts[0]


def test_automatic_truncation_is_taken_while_the_input_fits(site, script):
    assert respond(site, input="Hi", truncation="auto")["truncation"] == "disabled"


def test_a_tool_call_that_was_cut_off_is_left_out_unless_it_is_answered(site, script):
    items = [message("user", "Hi"), CALL | {"status": "incomplete", "arguments": '{"city": "Par'}]
    respond(site, input=items)
    respond(site, input=[*items, RESULT])
    assert ["weather" in prompt for prompt in script.prompts] == [False, True]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_tool_choice_forces_a_call(site, choice):
    tools = [{"type": "function", "name": "other"}, WEATHER]
    response = respond(site, input="Hi", tools=tools, tool_choice=choice, parallel_tool_calls=False, **NO_THINKING)
    (item,) = response["output"]
    assert (item["name"], json.loads(item["arguments"])) == ("weather", {"city": "Paris"})


def test_text_format_constrains_the_message(site):
    format = {"type": "json_schema", "name": "place", "schema": CITY | {"additionalProperties": False}}
    response = respond(site, input="Hi", text={"format": format}, **NO_THINKING)
    assert json.loads(summary(response)[0][2]) == {"city": "Paris"}
    response = respond(site, input="Hi", text={"format": {"type": "json_object"}}, max_output_tokens=2, **NO_THINKING)
    assert summary(response)[0][2].startswith("{")


def test_usage_counts_cached_tokens(site):
    first, second = (respond(site, input="Count me. " * 300, max_output_tokens=1)["usage"] for _ in range(2))
    assert first["input_tokens_details"]["cached_tokens"] < second["input_tokens_details"]["cached_tokens"]
    assert second["total_tokens"] == second["input_tokens"] + 1


def test_a_client_that_disconnects_aborts_its_request(site):
    with site.aborting(), site.open(PATH, {"input": "Hi", "ignore_eos": True, "stream": True}) as connection:
        assert connection.getresponse().readline() == b"event: response.created\n"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": None}, "input is required"),
        ({"input": 3}, "input must be text or a list of items, not 3"),
        ({"input": ["Hi"]}, "input[0] must be a JSON object"),
        ({"input": "\ud800"}, "input[0].content is not valid Unicode"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role must be one of"),
        ({"input": [message("user", "a", "input_file")]}, "input[0].content[0] has the type 'input_file'"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call', which is not supported"),
        ({"input": [{"id": "msg_1"}]}, "item_reference, which is not supported"),
        ({"input": [RESULT]}, "input[0] answers the call_id 'c1'"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1] has the type 'web_search'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0] has a chat completion's form"),
        ({"tools": [{"type": "function"}]}, "tools[0].name must be text"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice has the type 'file_search'"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "not among the tools"),
        ({"text": {"format": {"type": "json_schema"}}}, 'text.format needs "schema"'),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type must be"),
        ({"text": {"format": {"type": "json_object"}}, "structured_outputs": {"regex": "a"}}, "not both"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt is not supported"),
        ({"truncation": "middle"}, "truncation is not supported"),
        ({"truncation": "auto", "input": "word " * 33_000}, "maximum context length"),
        ({"max_tokens": 5}, "max_tokens is not supported on /v1/responses. Use max_output_tokens."),
        ({"response_format": {"type": "json_object"}}, "Use text.format."),
        ({"n": 2}, "n is not supported"),
        ({"prompt_logprobs": 0}, "prompt_logprobs is not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"previous_response_id": 1}, "previous_response_id must be text"),
        ({"stop": ["a"] * 200}, "--max-stop-strings"),
        ({"input": [{"x": json.loads("[" * 200 + "]" * 200)}]}, "--max-json-depth"),
    ],
)
def test_a_refusal_names_its_cause_and_starts_no_stream(site, fields, words):
    assert words in site.refusal(PATH, {"input": "Hi", "stream": True, "max_output_tokens": 1} | fields)


def test_a_number_that_json_cannot_write_back_is_refused(site):
    assert "too large" in site.refusal(PATH, b'{"input": "Hi", "metadata": {"a": 1e999}}')
    assert "too large" in site.refusal(PATH, b'{"input": [{"role": "user", "content": "Hi", "a": 1e999}]}')
