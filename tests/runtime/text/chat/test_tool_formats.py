"""What a template writes for a tool call, the parser reads back, and the grammar of a forced call accepts."""

import functools
import json
import random
import re

import jsonschema
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.runtime.text.chat.templates import (
    MARKERS,
    OWN,
    PUBLISHED,
    WITH_TOOLS,
    parse_reply,
    prompt_of,
    reply_spec,
    source_of,
    tokenizer_with,
)
from tests.text_models import EOS, TEMPLATE
from vattn import Chat, InvalidRequestError
from vattn.runtime.text.grammar import GrammarCompiler
from vattn.runtime.text.request_grammar import compile_request_grammar

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "unit": {"$ref": "#/$defs/unit"},
    "lines": {"type": "array", "items": {"type": "string"}},
    "point": {"type": "object", "properties": {"unit": {"$ref": "#/$defs/unit"}}, "additionalProperties": False},
}
EDIT = {"properties": PROPERTIES, "$defs": {"unit": {"enum": ["cm", "12", 7]}}}
ASK = [{"role": "user", "content": "Go."}]
EXAMPLE = {"text": "12", "count": 12, "flag": True, "limit": None, "lines": ["a\nb"], "point": {"unit": 7}}

AWKWARD = [
    "\n",
    " ",
    '"',
    "\\",
    "}",
    "]",
    "é😀",
    "1",
    "true",
    "None",
    "{}",
    "<",
    "</parameter>x",
    "</arg_value>x",
    "<b>",
]
texts = st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)
VALUES = {
    "text": texts,
    "count": st.integers(-(10**9), 10**9),
    "ratio": st.sampled_from([0.5, -2.25, 3]),
    "flag": st.booleans(),
    "limit": st.none() | st.integers(0, 9),
    "unit": st.sampled_from(["cm", 7]),
    "lines": st.lists(texts, max_size=2),
    "point": st.sampled_from([{}, {"unit": "12"}]),
}
arguments = st.fixed_dictionaries({}, optional=VALUES).map(lambda got: {key: got[key] for key in VALUES if key in got})
call_lists = st.lists(st.tuples(st.just("edit"), arguments) | st.just(("edit.undo", {})), min_size=1, max_size=3)


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters or {}, **fields}}


TOOLS = [tool("edit", EDIT), tool("edit.undo")]


def written_by_template(tokenizer, calls, thinking=False):
    """The chat, and the text after its prompt with which the template writes a reply with these tool calls."""
    options = {"tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": thinking}}
    message = {"role": "assistant", "reasoning": "Hm." * thinking, "tool_calls": []}
    for name, values in calls:
        message["tool_calls"].append({"id": "abcdefghi", "function": {"name": name, "arguments": json.dumps(values)}})
    chat = Chat(ASK, **options)
    prompt, whole = prompt_of(tokenizer, chat), prompt_of(tokenizer, Chat([*ASK, message], False, **options))
    text = whole.removeprefix(prompt)
    if not whole.startswith(prompt):  # DeepSeek's prompt opens the reasoning, and its history has none.
        assert prompt.endswith("<think>\n")
        text = "Hm.\n" * thinking + "</think>\n\n" + whole[len(prompt) - len("<think>\n") :]
    return chat, re.sub(r"(</s>|<\|im_end\|>\n|<\|eot_id\|>|<.end.of.sentence.>)$", "", text)


def at_most_what_fits(name, calls):
    return calls[:1] if "llama" in name else calls


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


def streamed_calls(output):
    calls = []
    for delta in output.tool_call_deltas:
        if delta.name:
            calls.append([delta.id, delta.name, ""])
        assert delta.index == len(calls) - 1
        calls[-1][2] += delta.arguments
    return calls


@functools.cache
def compiler_of(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.backend.get_vocab_size(), frozenset([EOS]))


def grammar_of(tokenizer, chat):
    return compile_request_grammar(compiler_of(tokenizer), None, reply_spec(tokenizer, chat), tokenizer.added_tokens)


def accepts(tokenizer, chat, text):
    matcher = grammar_of(tokenizer, chat).initial_matcher.deep_copy()
    return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_format_is_detected(name):
    described = tokenizer_with(source_of(name)).chat_template.describe()
    assert described["tool calls"] == PUBLISHED.get(name, name.partition("-")[0])


@pytest.mark.parametrize("name", WITH_TOOLS)
@settings(max_examples=15)
@given(call_lists, st.lists(st.integers(0, 300), max_size=8), st.booleans())
@example([("edit", EXAMPLE), ("edit", {"text": "\n a\n</parameter>x\n\n"})], [], True)
def test_rendering_tool_calls_and_parsing_them_gives_them_back_however_the_text_is_split(name, calls, cuts, thinking):
    special_tokens = tuple(marker for marker in MARKERS if marker in source_of(name))
    tokenizer, calls = tokenizer_with(source_of(name), special_tokens), at_most_what_fits(name, calls)
    chat, text = written_by_template(tokenizer, calls, thinking)
    reply = reply_spec(tokenizer, chat)
    for output in (parse_reply(tokenizer, reply, text, each, deltas=True) for each in (cuts, None)):
        assert json.dumps(calls_of(output)) == json.dumps(calls)  # Unlike ==, this tells 1 from true.
        assert (output.text, output.finish_reason) == ("", "tool_calls")
        assert output.reasoning == ("Hm." if "Hm." in text else "")
        assert streamed_calls(output) == [[call.id, call.name, call.arguments] for call in output.tool_calls]


@pytest.mark.parametrize("special_tokens", [(), tuple(MARKERS)], ids=["plain markers", "special markers"])
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_forced_tool_call_is_written_exactly_as_the_template_writes_it(name, thinking, special_tokens):
    tokenizer = tokenizer_with(source_of(name), special_tokens)
    for calls in ([("edit", EXAMPLE)], [("edit.undo", {}), ("edit", {"text": "", "unit": "cm"})]):
        chat, text = written_by_template(tokenizer, at_most_what_fits(name, calls), thinking)
        assert accepts(tokenizer, chat, text)
        assert not accepts(tokenizer, chat, text + "\n")
        for space in re.finditer(r"[ \n]", text.partition("12")[0].rpartition("text")[0].rpartition("</think>")[2]):
            at = space.start() + (text.index("</think>") + len("</think>") if "</think>" in text else 0)
            assert not accepts(tokenizer, chat, text[:at] + text[at + 1 :])


@pytest.mark.parametrize("special_tokens", [(), tuple(MARKERS)], ids=["plain markers", "special markers"])
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45", "glm47"])
def test_whatever_the_grammar_allows_parses_into_arguments_that_fit_the_schema(name, special_tokens):
    properties = PROPERTIES | {
        "text": {"type": "string", "pattern": "^[ab1 |]+$|^(x|y)z", "minLength": 2, "maxLength": 4},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "ratio": {"type": "string", "format": "uuid4"},
        "limit": {"anyOf": [{"enum": [1, 2]}, {"type": "null"}]},
        "lines": {"type": "array", "items": {"$ref": "#/properties/flag"}, "maxItems": 2},
    }
    schema = {"properties": properties, "required": ["text", "unit"], "$defs": {"unit": {"enum": ["cm", "12"]}}}
    tokenizer, rng, seen = tokenizer_with(OWN[name], special_tokens), random.Random(0), set()
    chat = Chat(ASK, tools=[tool("edit", schema)], tool_choice="required", parallel_tool_calls=False)
    for _ in range(20):
        matcher, token_ids = grammar_of(tokenizer, chat).initial_matcher.deep_copy(), []
        while not matcher.is_accepting():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            token_ids.append(int(rng.choice(np.flatnonzero(mask))))
            assert matcher.consume_token(token_ids[-1]), matcher.get_error()
        ((_, values),) = calls_of(parse_reply(tokenizer, reply_spec(tokenizer, chat), tokenizer.decode(token_ids), []))
        jsonschema.validate(values, schema | {"additionalProperties": False})
        seen |= values.keys()
    assert seen == properties.keys()


@pytest.mark.parametrize("special_tokens", [(), tuple(MARKERS)], ids=["plain markers", "special markers"])
@pytest.mark.parametrize("name", ["hermes", "glm45", "deepseek_v3"])
def test_with_a_strict_tool_the_model_may_write_text_and_then_a_valid_tool_call(name, special_tokens):
    tokenizer = tokenizer_with(OWN[name], special_tokens)
    chat, text = (
        Chat(ASK, tools=[tool("edit", EDIT, strict=True)]),
        written_by_template(tokenizer, [("edit", EXAMPLE)])[1],
    )
    assert all(accepts(tokenizer, chat, reply) for reply in ("So <b>.", text, "So <b>.\n" + text))
    assert not accepts(tokenizer, chat, "So." + text.replace("count", "other"))


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_its_tool_is_strict_or_a_tool_call_is_forced(name):
    tokenizer, schema = tokenizer_with(OWN[name]), {"properties": {"x": {"type": "integer", "not": {"const": 1}}}}
    tools = [tool("edit", EDIT, strict=True), tool("search", schema)]
    for call, is_allowed in [(("search", {"x": 2}), True), (("edit", EXAMPLE), True), (("edit", {"x": 2}), False)]:
        assert accepts(tokenizer, Chat(ASK, tools=tools), written_by_template(tokenizer, [call])[1]) == is_allowed
    both_strict = [tools[0], tool("search", schema, strict=True)]
    for chat in (Chat(ASK, tools=both_strict), Chat(ASK, tools=tools, tool_choice="required")):
        with pytest.raises(InvalidRequestError, match="cannot be enforced"):
            grammar_of(tokenizer, chat)


@pytest.mark.parametrize("name", OWN)
def test_a_tool_call_that_is_cut_off_anywhere_is_never_complete(name):
    tokenizer = tokenizer_with(OWN[name])
    chat, text = written_by_template(tokenizer, [("edit", {"text": "ab", "point": {}})])
    reply = reply_spec(tokenizer, chat)
    (whole,) = parse_reply(tokenizer, reply, text).tool_calls
    call_end = reply.tool_format.call_end or "}"
    for length in range(text.rindex(call_end) + len(call_end)):
        output = parse_reply(tokenizer, reply, text[:length], [], "length")
        assert (output.text, output.tool_calls, output.finish_reason) == (text[:length], [], "length")
        streamed = parse_reply(tokenizer, reply, text[:length], [], "length", deltas=True)
        assert (streamed.tool_calls, streamed.finish_reason) == ([], "length")
        for _, _, so_far in streamed_calls(streamed):
            assert so_far == whole.arguments[:-1][: len(so_far)]
            assert not streamed.text


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("values", [{"text": "x" * 50 + "STOP"}, {"lines": ["x" * 50 + "STOP"]}], ids=["text", "list"])
def test_arguments_stream_as_they_are_written(name, values):
    tokenizer = tokenizer_with(OWN[name])
    chat, text = written_by_template(tokenizer, [("edit", values)])
    output = parse_reply(tokenizer, reply_spec(tokenizer, chat), text.partition("STOP")[0], None, None, deltas=True)
    assert [call[1:] for call in streamed_calls(output)] == [["edit", json.dumps(values).partition("STOP")[0]]]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"enum": ["none", "low"]}, {"type": "null"}]}, "none", "none"),
        ({"type": ["string", "null"]}, "NULL", "NULL"),
        ({"type": ["string", "null"]}, "Nonetheless", "Nonetheless"),
        ({"type": "integer"}, " 5 ", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, '{\n "a": "b\nc"}', {"a": "b\nc"}),
        ({"allOf": [{"type": "string"}]}, "1", "1"),
        ({}, "[1]", [1]),
        ({}, "[1", "[1"),
        ({"$ref": "#/properties/x"}, "1", 1),
    ],
)
def test_an_xml_argument_gets_its_type_from_the_schema(schema, text, value):
    tokenizer = tokenizer_with(OWN["qwen3_coder"])
    reply = reply_spec(tokenizer, Chat(ASK, tools=[tool("f", {"properties": {"x": schema}})]))
    written = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert json.dumps(calls_of(parse_reply(tokenizer, reply, written))) == json.dumps([("f", {"x": value})])


def test_a_named_parser_overrides_detection():
    written = "<tool_call>\n<function=edit.undo>\n</function>\n</tool_call>"
    unknown = OWN["hermes"].replace("<tool_call>", "<invoke>")
    with pytest.raises(InvalidRequestError, match=r"unknown format.*--tool-call-parser"):
        prompt_of(tokenizer_with(unknown), Chat(ASK, tools=TOOLS))
    for source in (unknown, OWN["hermes"], TEMPLATE):
        tokenizer = tokenizer_with(source, tool_call_parser="qwen3_xml", reasoning_parser="deepseek_r1")
        output = parse_reply(tokenizer, reply_spec(tokenizer, Chat(ASK, tools=TOOLS)), "<think>So</think>" + written)
        assert (output.reasoning, calls_of(output)) == ("So", [("edit.undo", {})])
    assert "<function=its name>" in prompt_of(tokenizer, Chat(ASK, tools=TOOLS))


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseekv3"])
def test_a_template_that_lists_no_tools_is_told_of_them_in_its_own_format(name):
    prompt = prompt_of(tokenizer_with(source_of(name)), Chat(ASK, tools=TOOLS))
    assert re.search(r"edit\.undo.*To call one.*its name\n```json", prompt, re.DOTALL)
    assert "<tool_" not in prompt


def test_a_template_with_no_format_gets_hermes_and_says_so(caplog):
    tokenizer = tokenizer_with(TEMPLATE + " ")
    assert tokenizer.chat_template.describe()["tool calls"] == "hermes (the template has no format of its own)"
    for _ in range(2):
        assert '<tool_call>\n{"name": "its name", "arguments": {...}}' in prompt_of(tokenizer, Chat(ASK, tools=TOOLS))
    assert caplog.text.count("asks for the hermes format") == 1
