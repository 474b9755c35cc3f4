import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vattn import CompletionOutput, RequestOutput
from vattn.runtime.text.tools.formats import FORMATS, HERMES, LLAMA, MISTRAL, MISTRAL_ARGS
from vattn.runtime.text.tools.reply import Reply, ReplyParser
from vattn.runtime.tool_choice import ToolConfig

OFFER = ToolConfig(schemas={"f": {}, "g": {}})
F, G = '{"name": "f", "arguments": {"a": 1e999}}', '{"arguments":{"s":"</tool_call>}]"},"name":"g"}'
BOTH = [("f", '{"a": 1e999}'), ("g", '{"s":"</tool_call>}]"}')]
WRITE = {
    HERMES: lambda arguments: f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>',
    MISTRAL: lambda arguments: f'[TOOL_CALLS] [{{"name": "f", "arguments": {arguments}}}]',
    MISTRAL_ARGS: lambda arguments: f"[TOOL_CALLS]f[ARGS]{arguments}",
    LLAMA: lambda arguments: f'{{"name": "f", "parameters": {arguments}}}',
}


def parse(reply, pieces, reason="stop"):
    parser, whole = ReplyParser(reply), RequestOutput("", None, [])
    for count, text in enumerate(pieces, 1):
        parser.split(output := CompletionOutput(0, text, finish_reason=reason if count == len(pieces) else None))
        whole.add(RequestOutput("", None, [], [output]))
    output = whole.outputs[0]
    return output.reasoning, output.text, [(c.name, c.arguments) for c in output.tool_calls], output.finish_reason


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (HERMES, f"Well.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Well.", BOTH),
        (HERMES, f"<tool_call>{F}", "", BOTH[:1]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call> Done.', "Done.", [("f", "{}")]),
        (HERMES, f"<tool_call>oops</tool_call> <tool_call>{F}</tool_call>", "<tool_call>oops</tool_call>", BOTH[:1]),
        (MISTRAL, f'[TOOL_CALLS] [{F}, {G[:-1]}, "id": "abcdefghi"}}]', "", BOTH),
        (MISTRAL_ARGS, "So[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{ }", "So", [("f", "{}"), ("g", "{ }")]),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {"a": 1e999}}', "", BOTH[:1]),
        (LLAMA, f" {F}; {G}\n", "", BOTH),
    ],
)
def test_calls_are_taken_out_of_the_text(format, text, content, calls):
    for pieces in ([text], [*text, ""]):
        assert parse(Reply(OFFER, format), pieces) == ("", content, calls, "tool_calls")


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, " 1 <tool 2 \n"),
        (HERMES, 'a <tool_call>{"name": "unknown"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"cut'),
        (HERMES, "<tool_call>" + "[" * 2000),
        (MISTRAL, "[TOOL_CALLS] []"),
        (LLAMA, '{"name": "Ada"}'),
        (LLAMA, f"Write {F}"),
        (LLAMA, f"{F} is a call."),
    ],
    ids=range(10),
)
def test_what_is_no_call_stays_content(format, text):
    for pieces in ([text], [*text, ""]):
        assert parse(Reply(OFFER, format), pieces) == ("", text, [], "stop")


def test_a_call_is_given_out_as_soon_as_it_is_whole():
    assert parse(Reply(OFFER, HERMES), ["Hi <", f"tool_call>{F}</tool_call>"], None) == ("", "Hi", BOTH[:1], None)


def test_without_parallel_calls_only_the_first_is_kept():
    reply = Reply(ToolConfig(schemas=OFFER.schemas, parallel=False), MISTRAL)
    assert parse(reply, [f"[TOOL_CALLS][{F}, {G}]"])[2] == BOTH[:1]


@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "content"),
    [
        (False, f"<think>\nUse <tool_call>{F}.\n</think>\n\nNo.", f"Use <tool_call>{F}.", "No."),
        (False, "Say <think>x</think>", "", "Say <think>x</think>"),
        (False, "<think>cut </thi", "cut </thi", ""),
        (False, "<thi", "", "<thi"),
        (True, "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
    ],
)
def test_a_thought_comes_apart_from_the_answer(opened, text, reasoning, content):
    assert parse(Reply(OFFER, HERMES, True, opened), [*text, ""], "length") == (reasoning, content, [], "length")


values = st.recursive(st.integers() | st.text('a"\\}]</> é', max_size=6), lambda inner: st.lists(inner, max_size=2))
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>"]
scraps = st.sampled_from([*MARKERS, F, G, *'{}[],;"<f \n', *(write("{}") for write in WRITE.values())])


@pytest.mark.parametrize("format", FORMATS, ids=range(4))
@given(st.dictionaries(st.text(max_size=3), values, max_size=3), st.booleans())
def test_any_arguments_come_through_as_written(format, arguments, in_ascii):
    written = json.dumps(arguments, ensure_ascii=in_ascii)
    assert parse(Reply(OFFER, format), [*WRITE[format](written), ""]) == ("", "", [("f", written)], "tool_calls")


@pytest.mark.parametrize("format", [*FORMATS, None], ids=range(5))
@given(st.lists(scraps, max_size=10).map("".join), st.lists(st.integers(0, 150), max_size=6), st.integers(0, 2))
def test_the_result_is_the_same_however_the_text_is_split(format, text, cuts, thinking):
    reply, cuts = Reply(OFFER, format, thinking > 0, thinking > 1), sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(reply, pieces) == parse(reply, [*text, ""]) == parse(reply, [text])
