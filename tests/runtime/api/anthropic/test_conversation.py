"""From Anthropic's messages to the ones that a chat template gets."""

import pytest

from tests.runtime.text.chat.templates import WITH_TOOLS, prompt_of, source_of, tokenizer_with
from vattn.runtime.api.anthropic.count_tokens import CountTokensBody
from vattn.runtime.api.calls.validation import validate

READ = {"name": "read", "description": "Reads a file", "input_schema": {"type": "object", "properties": {"path": {}}}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words):
    return {"type": "text", "text": words}


def chat(*turns, **fields):
    messages = [{"role": role, "content": content} for role, content in turns]
    return validate(CountTokensBody, {"messages": messages, **fields}).chat()


def use(path):
    return {"type": "tool_use", "id": f"toolu_{path}", "name": "read", "input": {"path": path}}


def result(path, **fields):
    return {"type": "tool_result", "tool_use_id": f"toolu_{path}", **fields}


def test_an_agents_turns_become_the_chat_routes_messages():
    thought = {"type": "thinking", "thinking": "Three files.", "signature": "x"}
    results = [result("a", content="A"), result("b", content=[text("No"), text("such file")], is_error=True)]
    converted = chat(
        ("system", "Be kind."),
        ("user", [text("Hello") | CACHED]),
        ("user", "Read them."),
        ("assistant", [thought, {"type": "redacted_thinking", "data": "x"}, text("Reading."), use("a")]),
        ("assistant", [use("b"), use("c")]),
        ("user", [*results, result("c"), text("Go on.")]),
        system=[text("Be brief.") | CACHED],
        tools=[READ | CACHED | {"strict": True}],
    )
    calls = [
        {"id": f"toolu_{path}", "type": "function", "function": {"name": "read", "arguments": {"path": path}}}
        for path in "abc"
    ]
    assert converted.messages == [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "Hello\nRead them."},
        {"role": "assistant", "content": "Reading.", "reasoning": "Three files.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_a", "content": "A"},
        {"role": "tool", "tool_call_id": "toolu_b", "content": "Error: No\nsuch file"},
        {"role": "tool", "tool_call_id": "toolu_c", "content": ""},
        {"role": "user", "content": "Go on."},
    ]
    function = {"name": "read", "description": "Reads a file", "parameters": READ["input_schema"], "strict": True}
    assert converted.tools == [{"type": "function", "function": function}]
    assert not converted.continue_final_message


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_each_prompt_of_claude_codes_tool_loop_extends_the_one_before(name):
    """It changes a line of the system prompt with each request, and adds a system message with each turn."""
    tokenizer, turns, previous = tokenizer_with(source_of(name)), [("user", "Read them.")], ""
    for path in "abc":
        turns += [("assistant", [use(path)]), ("user", [result(path, content="Text")]), ("system", f"Note {path}")]
        system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={path};"), text("Be brief.")]
        prompt = prompt_of(tokenizer, chat(*turns, system=system, tools=[READ]))
        assert prompt.startswith(previous)
        assert "Be brief." in prompt
        previous = prompt[: prompt.index(f"Note {path}")]


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        ({"type": "image", "source": {"type": "base64", "data": "AAAA"}}, "returned image content, which you cannot"),
        ({"type": "document", "source": {"type": "base64", "data": "AAAA"}}, "returned file content, which you cannot"),
        ({"type": "document", "source": {"type": "text", "data": "Page one"}}, "Page one"),
        ({"type": "tool_reference", "tool_name": "grep"}, "You can call the tool grep."),
    ],
)
def test_a_tools_result_that_is_not_text_does_not_end_the_conversation(block, shown):
    turns = ("user", "Read it."), ("assistant", [use("a")]), ("user", [result("a", content=[text("Here:"), block])])
    first_line, rest = chat(*turns).messages[-1]["content"].split("\n")
    assert (first_line, shown in rest, "AAAA" in rest) == ("Here:", True, False)


def test_a_system_message_that_only_sets_the_effort_adds_nothing():
    hello = {"role": "user", "content": "Hi"}
    body = {"messages": [hello, {"role": "system", "output_config": {"effort": "low"}}]}
    assert validate(CountTokensBody, body).chat().messages == [hello]


def test_a_last_assistant_message_is_continued_unless_it_is_empty():
    continued, empty = chat(("user", "Hi"), ("assistant", [text("Well,")])), chat(("user", "Hi"), ("assistant", ""))
    assert (continued.continue_final_message, continued.messages[-1]["content"]) == (True, "Well,")
    assert (empty.continue_final_message, len(empty.messages)) == (False, 1)


@pytest.mark.parametrize(
    ("choice", "offered", "required", "parallel"),
    [
        (None, 2, False, True),
        ({"type": "auto", "disable_parallel_tool_use": True}, 2, False, False),
        ({"type": "any"}, 2, True, True),
        ({"type": "tool", "name": "read"}, 1, True, False),
        ({"type": "none"}, 0, False, True),
    ],
)
def test_tool_choice(choice, offered, required, parallel):
    config = chat(("user", "Hi"), tools=[READ, READ | {"name": "other"}], tool_choice=choice).tool_config()
    assert (len(config.schemas), config.required, config.parallel) == (offered, required, parallel)


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, {}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"enable_thinking": True}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"x": 1}}, {"enable_thinking": True, "x": 1}),
    ],
)
def test_thinking_and_effort_reach_the_template(fields, variables):
    assert chat(("user", "Hi"), **fields).template_variables() == variables
