"""Gemma 4's formats for tool calls and thoughts."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.runtime.text.chat.templates import GEMMA_4, parse_reply, prompt_of, reply_spec, tokenizer_with
from tests.runtime.text.chat.test_tool_formats import (
    ASK,
    EXAMPLE,
    PROPERTIES,
    TOOLS,
    accepts,
    call_lists,
    calls_of,
    grammar_of,
    streamed_calls,
    tool,
)
from vattn import Chat, InvalidRequestError
from vattn.runtime.text.tool_formats.gemma import GEMMA_4 as FORMAT

MARKERS = ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>")
both_kinds_of_markers = pytest.mark.parametrize("markers", [MARKERS, ()], ids=["special markers", "plain markers"])


def forced(schema):
    return Chat(ASK, tools=[tool("f", schema)], tool_choice="required", parallel_tool_calls=False)


@both_kinds_of_markers
@settings(max_examples=15)
@given(call_lists, st.lists(st.integers(0, 300), max_size=8))
@example([("edit", EXAMPLE), ("edit", {"text": '},a:"<|'})], [])
def test_what_the_template_writes_is_parsed_back_and_fits_the_grammar(markers, calls, cuts):
    tokenizer = tokenizer_with(GEMMA_4, markers)
    chat = Chat(ASK, tools=TOOLS, tool_choice="required", reasoning_effort="low")
    written = [{"function": {"name": name, "arguments": values}} for name, values in calls]
    whole = Chat([*ASK, {"role": "assistant", "reasoning": "Hm.", "tool_calls": written}], False, tools=TOOLS)
    text = prompt_of(tokenizer, whole).removeprefix(prompt_of(tokenizer, chat)).removesuffix("</s>")
    assert accepts(tokenizer, chat, text)
    for output in (
        parse_reply(tokenizer, reply_spec(tokenizer, chat), text, each, deltas=True) for each in (cuts, None)
    ):
        assert json.dumps(calls_of(output)) == json.dumps(calls, sort_keys=True)
        assert (output.reasoning, output.text, output.finish_reason) == ("Hm.", "", "tool_calls")
        assert streamed_calls(output) == [[call.id, call.name, call.arguments] for call in output.tool_calls]


@both_kinds_of_markers
def test_whatever_the_grammar_allows_parses_into_arguments_that_fit_the_schema(markers):
    tree = {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
    properties = PROPERTIES | {
        "text": {"type": "string", "pattern": "^[ab1 ,}]+$", "minLength": 2, "maxLength": 4},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "ratio": {"$ref": "#/$defs/tree"},
        "limit": {"enum": [1, None, {"a": ["b"]}]},
        "lines": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "pair": {"type": "array", "prefixItems": [{"const": "x"}, {"type": "null"}], "items": False},
        "some": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
        "free": {"type": "object", "patternProperties": {"^k[12]$": {"const": 1}}, "additionalProperties": False},
    }
    schema = {"properties": properties, "required": ["lines"], "$defs": {"unit": {"enum": ["cm", 7]}, "tree": tree}}
    tokenizer, chat, rng, seen = tokenizer_with(GEMMA_4, markers), forced(schema), random.Random(0), set()
    grammar, reply = grammar_of(tokenizer, chat), reply_spec(tokenizer, chat)
    for _ in range(60):
        matcher, token_ids = grammar.initial_matcher.deep_copy(), []
        while not matcher.is_accepting():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            token_ids.append(int(rng.choice(np.flatnonzero(mask))))
            assert matcher.consume_token(token_ids[-1]), matcher.get_error()
        ((_, values),) = calls_of(parse_reply(tokenizer, reply, tokenizer.decode(token_ids), []))
        jsonschema.validate(values, schema | {"additionalProperties": False})
        seen |= values.keys()
    assert seen == properties.keys()


def test_a_free_schema_takes_any_value_and_one_that_cannot_be_enforced_is_refused():
    tokenizer = tokenizer_with(GEMMA_4, MARKERS)
    call = FORMAT.write_calls([("f", {"a": [1.5, {"b": [[], "c"]}, None], "ab": True, "b": -2})])
    assert accepts(tokenizer, forced({"type": "object"}), call)
    assert accepts(tokenizer, forced({"properties": {"a": {}}, "additionalProperties": True}), call)
    for value, cause in ({"not": {"const": 1}}, "cannot be enforced.*has not"), ({"maxItems": "2"}, "maxItems"):
        with pytest.raises(InvalidRequestError, match=cause):
            grammar_of(tokenizer, forced({"properties": {"x": value}}))


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ('{ <|"|>a b<|"|> : None, "c": "d\\n", e f:[ 1 , True ] }', {"a b": None, "c": "d\n", "e f": [1, True]}),
        *((broken, None) for broken in ("{a:bare}", "{a:1 b:2}", "{a:[1}", "{a:}", "[]", "{a:" + "[" * 2000)),
    ],
    ids=lambda each: str(each)[:20],
)
def test_loose_arguments_are_read_and_broken_ones_stay_in_the_content(written, values):
    tokenizer, text = tokenizer_with(GEMMA_4, MARKERS), f"<|tool_call>call:f{written}<tool_call|>"
    output = parse_reply(tokenizer, reply_spec(tokenizer, forced({})), text, [])
    assert (calls_of(output), output.text) == (([("f", values)], "") if values else ([], text))


def test_a_tool_call_that_is_cut_off_anywhere_is_never_complete():
    tokenizer, text = tokenizer_with(GEMMA_4), FORMAT.write_calls([("f", {"a": ["b", 12, True], "c": {}})])
    for length in range(len(text)):
        output = parse_reply(tokenizer, reply_spec(tokenizer, forced({})), text[:length], [], "length")
        assert (output.text, output.tool_calls) == (text[:length], [])


def test_text_beside_a_tool_call_stays_before_it_and_leaves_the_turn_open():
    """Like the published template, this one ends the turn if a message has text, which it writes after the results."""
    source = (
        "{% for m in messages if m.role != 'tool' %}{{ m.reasoning }}{% for c in m.tool_calls %}"
        "<|tool_call>call:{{ c.function.name }}{}<tool_call|>{{ messages[-1].content if messages[-1].role == 'tool' }}"
        "{% endfor %}{{ m.content }}{{ '</s>' if m.content and (m.role == 'user' or loop.last) }}{% endfor %}"
    )
    calls = [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]
    reply = {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": calls}
    chat = Chat([*ASK, reply, {"role": "tool", "tool_call_id": "1", "content": "done"}])
    assert prompt_of(tokenizer_with(source, MARKERS), chat).endswith("</s>Hm.Wait.<|tool_call>call:f{}<tool_call|>done")
