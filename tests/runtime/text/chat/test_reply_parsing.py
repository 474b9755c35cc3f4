"""How a reply's text is split into reasoning, content and tool calls, also when the model writes it badly."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.text.chat.templates import OWN, parse_reply, prompt_of, reply_spec, source_of, tokenizer_with
from tests.text_models import TEMPLATE
from vattn import Chat
from vattn.runtime.text.chat.reasoning import THINK_TAGS
from vattn.runtime.text.chat.reply_spec import ReplySpec
from vattn.runtime.text.tool_formats.glm import GLM_45
from vattn.runtime.text.tool_formats.hermes import HERMES
from vattn.runtime.text.tool_formats.llama import LLAMA
from vattn.runtime.text.tool_formats.mistral import MISTRAL_ARGS, MISTRAL_LIST
from vattn.runtime.text.tool_formats.registry import TOOL_FORMATS
from vattn.runtime.tool_choice import ToolConfig

TOOLS = ToolConfig(schemas={"f": {}, "g": {}})
F, G = '{"name": "f", "arguments": {"a": 1e999}}', '{"arguments":{"s":"</tool_call>}]"},"name":"g"}'
BOTH = [("f", '{"a": 1e999}'), ("g", '{"s":"</tool_call>}]"}')]
FORMATS = list(dict.fromkeys(each for formats in TOOL_FORMATS.values() for each in formats))
ASK = [{"role": "user", "content": "Go."}]


def parse(reply, text, cuts=None, finish_reason="stop", **params):
    output = parse_reply(tokenizer_with(TEMPLATE), reply, text, cuts, finish_reason, **params)
    return output.reasoning, output.text, [(c.name, c.arguments) for c in output.tool_calls], output.finish_reason


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (HERMES, f"Well.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Well.", BOTH),
        (HERMES, f"<tool_call>{F}", "", BOTH[:1]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call> Done.', "Done.", [("f", "{}")]),
        (HERMES, f"<tool_call>oops</tool_call> <tool_call>{F}</tool_call>", "<tool_call>oops</tool_call>", BOTH[:1]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a":\n"1\n\t2"}}', "", [("f", '{"a":\n"1\\n\\t2"}')]),
        (MISTRAL_LIST, f'[TOOL_CALLS] [{F}, {G[:-1]}, "id": "abcdefghi"}}]', "", BOTH),
        (MISTRAL_ARGS, "So[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{ }", "So", [("f", "{}"), ("g", "{ }")]),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {"a": 1e999}}', "", BOTH[:1]),
        (LLAMA, f" {F}; {G}\n", "", BOTH),
        (GLM_45, "<tool_call>f <arg_key>a</arg_key> <arg_value>b</arg_value>", "", [("f", '{"a": "b"}')]),
    ],
    ids=range(10),
)
def test_tool_calls_are_taken_out_of_the_text(format, text, content, calls):
    for cuts in ([], None):
        assert parse(ReplySpec(TOOLS, format), text, cuts) == ("", content, calls, "tool_calls")


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, " 1 <tool 2 \n<tool"),
        (HERMES, 'a <tool_call>{"name": "unknown"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"cut'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}"),
        (MISTRAL_LIST, "[TOOL_CALLS] []"),
        (LLAMA, '{"name": "Ada"}'),
        (LLAMA, f"Write {F}"),
        (LLAMA, f"{F} is a call."),
        (GLM_45, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>as in <tool_call>g\n</tool_call>"),
    ],
    ids=range(11),
)
def test_what_is_no_tool_call_stays_content(format, text):
    for cuts in ([], None):
        assert parse(ReplySpec(TOOLS, format), text, cuts) == ("", text, [], "stop")


def test_a_tool_call_is_reported_as_soon_as_it_is_complete():
    assert parse(ReplySpec(TOOLS, HERMES), f"Hi <tool_call>{F}</tool_call>", None, None) == ("", "Hi", BOTH[:1], None)


def test_a_stop_string_cuts_a_tool_call_off_unless_it_is_the_closing_marker():
    reply, text = ReplySpec(TOOLS, GLM_45), "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>b</arg_value>\n"
    assert parse(reply, text + "</tool_call>", stop="</tool_call>") == ("", "", [("f", '{"a": "b"}')], "tool_calls")
    assert parse(reply, text + "<arg_key>c", stop="<arg_key>c") == ("", text, [], "stop")


def test_a_stream_that_has_begun_a_broken_tool_call_does_not_finish_with_tool_calls():
    text = f'<tool_call>{F}</tool_call><tool_call>{{"name": "g", "arguments": {{"a": oops}}}}</tool_call>'
    assert parse(ReplySpec(TOOLS, HERMES), text, deltas=True)[2:] == (BOTH[:1], "stop")


def test_without_parallel_tool_calls_only_the_first_is_kept():
    reply = ReplySpec(ToolConfig(schemas=TOOLS.schemas, parallel=False), MISTRAL_LIST)
    assert parse(reply, f"[TOOL_CALLS][{F}, {G}]", deltas=True) == ("", "", BOTH[:1], "tool_calls")


@pytest.mark.parametrize(
    ("prefilled", "text", "reasoning", "content"),
    [
        (None, f"<think>\nUse <tool_call>{F}.\n</think>\n\nNo.", f"Use <tool_call>{F}.", "No."),
        (None, "Say <think>x</think>", "", "Say <think>x</think>"),
        (None, "<think>cut </thi", "cut </thi", ""),
        (None, "<thi", "", "<thi"),
        ("", "\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("Let me", " see.</think>Yes.", " see.", "Yes."),
    ],
)
def test_the_reasoning_is_split_from_the_answer(prefilled, text, reasoning, content):
    reply = ReplySpec(TOOLS, HERMES, reasoning=THINK_TAGS, prefilled_reasoning=prefilled)
    assert parse(reply, text, None, "length") == (reasoning, content, [], "length")


@pytest.mark.parametrize("in_template", [False, True])
def test_mistrals_reasoning_is_split_from_the_answer(in_template):
    tokenizer = tokenizer_with("[THINK][/THINK]" * in_template + OWN["mistral-args"], ("[THINK]", "[/THINK]"))
    output = parse_reply(tokenizer, reply_spec(tokenizer, Chat(ASK)), "[THINK]Hm.[/THINK]Yes.")
    assert (output.reasoning, output.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("special_tokens", [(), ("<think>", "</think>")])
@pytest.mark.parametrize(
    ("stop", "reasoning", "content"),
    [
        ("Question:", "Question: why?\n\nHm.", "So.\n\n"),
        ("\n\n", "Question: why?\n\nHm.", "So."),
        ("</think>", "Question: why?\n\nHm.", ""),
        ("</think>\n\n", "Question: why?\n\nHm.", ""),
        ("</s>", "Question:", ""),
    ],
)
def test_stop_strings_apply_to_the_answer_unless_they_are_a_marker(special_tokens, stop, reasoning, content):
    tokenizer, text = (
        tokenizer_with(TEMPLATE, special_tokens),
        "<think>Question:</s> why?\n\nHm.</think>\n\nSo.\n\nQuestion: a",
    )
    for cuts in ([], None):
        output = parse_reply(tokenizer, ReplySpec(reasoning=THINK_TAGS), text, cuts, "length", stop=stop)
        assert (output.reasoning, output.text, output.stop_reason) == (reasoning, content, stop)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "nemotron_3_nano", "glm4moe", "deepseekv3"])
def test_a_message_that_ends_inside_its_reasoning_is_continued_there(name, thinking):
    tokenizer, messages = tokenizer_with(source_of(name)), [*ASK, {"role": "assistant", "content": "<think>Let me"}]
    chat = Chat(messages, continue_final_message=True, chat_template_kwargs={"enable_thinking": thinking})
    prompt = prompt_of(tokenizer, chat)
    assert (prompt.endswith("<think>Let me"), prompt.count("think>")) == (True, 1)
    output = parse_reply(tokenizer, reply_spec(tokenizer, chat), " see.\n</think>\n\nYes.")
    assert (output.reasoning, output.text) == (" see.", "Yes.")


@pytest.mark.parametrize("prefilled", ["<think>\n\n</think>\n\nIt is", "<think>Hm.</think>It is"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "nemotron_3_nano", "glm4moe", "deepseekv3"])
def test_a_message_that_is_past_its_reasoning_is_continued_in_its_answer(name, prefilled):
    tokenizer = tokenizer_with(source_of(name))
    chat = Chat([*ASK, {"role": "assistant", "content": prefilled}], continue_final_message=True)
    prompt = prompt_of(tokenizer, chat)
    assert (prompt.endswith(prefilled), prompt.count("think>")) == (True, 2)
    output = parse_reply(tokenizer, reply_spec(tokenizer, chat), " so.")
    assert (output.reasoning, output.text) == ("", " so.")


@pytest.mark.parametrize("format", [*FORMATS, None], ids=lambda format: format and format.name)
@settings(max_examples=60)
@given(st.data(), st.lists(st.integers(0, 150), max_size=6), st.sampled_from([None, ""]), st.booleans())
def test_the_result_is_the_same_however_the_text_is_split(format, data, cuts, prefilled, deltas):
    call = (format or HERMES).write_calls([("f", {"a": "b", "c": [1]})])
    scraps = st.sampled_from([call, "<think>", "</think>", "<|python_tag|>", F, G, *'{}[],;"<f \n'])
    slices = st.builds(lambda start, end: call[start:end], st.integers(0, 40), st.integers(0, len(call)))
    text = "".join(data.draw(st.lists(scraps | slices | st.integers(1, len(call)).map(lambda n: call[:n]), max_size=6)))
    reply = ReplySpec(TOOLS, format, reasoning=THINK_TAGS, prefilled_reasoning=prefilled)
    assert len({repr(parse(reply, text, each, deltas=deltas)) for each in (cuts, None, [])}) == 1
