"""Each format through a real engine, with a random model and small templates that write calls as its family does."""

import contextlib
import json
import re
from dataclasses import replace

import pytest

from tests.runtime.api.grpc.serving import serve
from tests.runtime.text.chat.templates import DEEPSEEK_MARKERS, OWN
from tests.support import greedy, save_random_llama
from tests.text_models import TEMPLATE, save_byte_level
from vattn import LLM, Chat, Client, InvalidRequestError, SamplingParams


def template(call):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
        "{% endif %}</s>{% endfor %}<assistant>"
    )


HERMES = template("<tool_call>\n{{ f | tojson }}\n</tool_call>")
THINKS = HERMES + "{{ {'no': '<think></think>', 'yes': '<think>'}.get(think, '') }}"
FAMILIES = {  # a template, the markers that are special tokens, and how a forced call begins
    "hermes": (HERMES, [], '<tool_call>\n{"name": "'),
    "qwen": (HERMES, ["<tool_call>", "</tool_call>"], '<tool_call>\n{"name": "'),
    "mistral": (
        template("{{ '[TOOL_CALLS] [' if loop.first }}{{ f | tojson }}{{ ']' if loop.last else ', ' }}"),
        ["[TOOL_CALLS]"],
        '[TOOL_CALLS] [{"name": "',
    ),
    "mistral-args": (
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[ARGS]"],
        "[TOOL_CALLS]",
    ),
    "llama": (template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'), [], '{"name": "'),
    "qwen-xml": (OWN["qwen3_coder"], ["<tool_call>", "</tool_call>"], "<tool_call>\n<function="),
    "deepseek": (OWN["deepseek_v3"], DEEPSEEK_MARKERS, DEEPSEEK_MARKERS[0]),
    "none": (TEMPLATE, [], '<tool_call>\n{"name": "'),
}
DICE = {
    "properties": {"sides": {"$ref": "#/$defs/sides"}},
    "required": ["sides"],
    "additionalProperties": False,
    "$defs": {"sides": {"enum": [6, 20]}},
}
ROLL = {"type": "function", "function": {"name": "roll", "parameters": DICE}}
TOOLS = [ROLL, {"type": "function", "function": {"name": "rest"}}]
CALLS = {("roll", '{"sides": 6}'), ("roll", '{"sides": 20}'), ("rest", "{}")}
ASK = [{"role": "user", "content": "Play."}]
WILD = SamplingParams(n=8, seed=0, temperature=20, max_tokens=400)


@contextlib.contextmanager
def engine(folder, chat_template, markers=()):
    tokenizer = save_byte_level(folder)
    tokenizer.add_special_tokens(list(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    model = save_random_llama(folder, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=2048)
    with LLM(model, chat_template=chat_template, device="cpu", kv_cache_memory="64MiB") as llm:
        llm.ids, llm.decode = tokenizer.token_to_id, lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
        yield llm


def calls_of(output):
    return [(call.name, call.arguments) for call in output.tool_calls]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with engine(tmp_path_factory.mktemp("thinks"), THINKS, ["<think>", "</think>", "<tool_call>"]) as llm:
        yield llm


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_is_made_in_the_templates_format_and_its_result_goes_back(tmp_path, family):
    chat_template, markers, beginning = FAMILIES[family]
    with engine(tmp_path, chat_template, markers) as llm:
        outputs = llm.chat(ASK, WILD, tools=TOOLS, tool_choice="required")[0].outputs
        for output in outputs:
            assert llm.decode(output.token_ids).startswith(beginning)
            assert set(map(llm.ids, markers)) <= set(output.token_ids)
            assert (output.text, output.finish_reason) == ("", "tool_calls")
            assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in output.tool_calls)
        assert {call for output in outputs for call in calls_of(output)} == CALLS
        assert any(len(output.tool_calls) > 1 for output in outputs) == (family != "llama")

        named = llm.chat(ASK, replace(WILD, n=1), tools=TOOLS, tool_choice=ROLL)[0].outputs[0]
        (call,) = named.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "four"}
        prompt = llm.chat([*ASK, named.message, result], greedy(1), tools=TOOLS)[0].prompt
        assert re.search(f'"rest".*Play.*roll.*sides.*{json.loads(call.arguments)["sides"]}.*four', prompt, re.DOTALL)


@pytest.mark.parametrize("think", ["yes", "maybe", "no"])
def test_a_constraint_begins_after_the_reasoning(llm, think):
    params = replace(WILD, temperature=1, logit_bias={llm.ids("<think>"): 100, llm.ids("</think>"): 5})
    options = {"chat_template_kwargs": {"think": think}}
    answers = llm.chat(ASK, replace(params, structured_outputs={"grammar": 'start: "a" | "b"'}), **options)[0].outputs
    called = llm.chat(ASK, params, tools=TOOLS, tool_choice=ROLL, **options)[0].outputs
    assert all(output.text in ("a", "b") for output in answers)
    assert all(len(output.tool_calls) == 1 and not output.text for output in called)
    assert any(output.reasoning for output in answers + called) == (think != "no")


def test_the_reasoning_ends_at_its_marker_also_when_that_is_plain_text(tmp_path):
    with engine(tmp_path, THINKS) as llm:
        chat = Chat(ASK, chat_template_kwargs={"think": "yes"})
        grammar = llm._frontend.prepare(chat, SamplingParams(structured_outputs={"choice": ["a"]})).requests[0].grammar
        for text, allowed in [("x</think>\n\na", True), ("x</think>\n\nb</think>\n\na", False)]:
            matcher = grammar.initial_matcher.deep_copy()
            matcher.consume_tokens(llm._frontend.tokenize(text, False)[1])
            assert (matcher.is_accepting() and not matcher.is_error()) == allowed


def test_auto_leaves_the_model_free_and_none_hides_the_tools(llm):
    options = {"tools": TOOLS, "chat_template_kwargs": {"think": "no"}}
    auto, none = (llm.chat(ASK, greedy(8), tool_choice=choice, **options)[0] for choice in ("auto", "none"))
    assert auto.outputs[0].token_ids == llm.generate(auto.prompt_token_ids, greedy(8))[0].outputs[0].token_ids
    assert ("roll" in auto.prompt, "roll" in none.prompt) == (True, False)


def test_a_strict_tool_may_follow_text_and_matches_its_schema(llm):
    strict = {"type": "function", "function": ROLL["function"] | {"strict": True}}
    params = replace(WILD, temperature=1, logit_bias={llm.ids("<tool_call>"): 5, llm.ids("</s>"): 3})
    options = {"parallel_tool_calls": False, "chat_template_kwargs": {"think": "no"}}
    outputs = llm.chat(ASK, params, tools=[strict], **options)[0].outputs
    assert any(output.text and output.tool_calls for output in outputs)
    assert all(set(calls_of(output)) <= CALLS and "<tool_call>" not in output.text for output in outputs)


@pytest.mark.parametrize("family", ["qwen", "llama"])
def test_beside_a_schema_the_model_calls_or_answers(tmp_path, family):
    schema = {"type": "object", "properties": {"name": {"const": "Ada"}}, "required": ["name"]}
    params = replace(WILD, n=16, structured_outputs={"json": schema | {"additionalProperties": False}})
    with engine(tmp_path, *FAMILIES[family][:2]) as llm:
        outputs = llm.chat(ASK, params, tools=TOOLS, parallel_tool_calls=False)[0].outputs
    assert {(output.text, len(output.tool_calls)) for output in outputs} == {('{"name": "Ada"}', 0), ("", 1)}


def test_a_client_streams_what_the_engine_returns(llm):
    chat = Chat(ASK, chat_template_kwargs={"think": "yes"}, tools=TOOLS, tool_choice=ROLL)
    params = SamplingParams(seed=1, max_tokens=400, logit_bias={llm.ids("</think>"): 4})
    with serve(llm) as served, Client(served.address) as client:
        whole, *later = client.stream(chat, params)
    for piece in later:
        whole.add(piece)
    ours, theirs = llm.generate(chat, params)[0].outputs[0], whole.outputs[0]
    assert all([ours.reasoning, ours.tool_calls])
    assert (theirs.reasoning, calls_of(theirs), theirs.finish_reason) == (ours.reasoning, calls_of(ours), "tool_calls")


def function(**fields):
    return {"type": "function", "function": {"name": "f", **fields}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ROLL}, "must be a list"),
        ({"tools": [{"name": "f"}]}, r"tools\[0\] must be"),
        ({"tools": [function(name='a"b')]}, "needs a name"),
        ({"tools": [ROLL, ROLL]}, "Two tools are named roll"),
        ({"tools": [function(parameters={"type": "array"})]}, "schema of an object"),
        ({"tools": [function(parameters={"not": {}})], "tool_choice": "required"}, "cannot be enforced"),
        ({"tools": TOOLS, "tool_choice": function()}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "sampling_params": SamplingParams(detokenize=False)}, "need detokenize"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [function(arguments=5)]}]},
            "arguments must be a JSON object",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "must be an object with a function"),
    ],
)
def test_bad_tools_are_refused(llm, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.chat(**{"messages": ASK} | options)


def test_an_unknown_format_is_refused_and_plain_chat_still_works(tmp_path):
    with engine(tmp_path, template("[{{ f.name }}()]")) as llm:
        with pytest.raises(InvalidRequestError, match="unknown format"):
            llm.chat(ASK, tools=TOOLS)
        assert json.dumps(TOOLS) not in llm.chat(ASK, greedy(1), tools=TOOLS, tool_choice="none")[0].prompt


@pytest.mark.parametrize("parameters", [{"type": "object", "properties": {}}, {"properties": {}, "required": []}, {}])
def test_a_forced_tool_that_lists_no_arguments_gets_none(llm, parameters):
    tool, options = function(parameters=parameters), {"chat_template_kwargs": {"think": "no"}}
    outputs = llm.chat(ASK, WILD, tools=[tool], tool_choice=tool, **options)[0].outputs
    assert {(*calls_of(output), output.finish_reason) for output in outputs} == {(("f", "{}"), "tool_calls")}


def test_a_forced_tool_with_free_form_arguments_may_have_any(llm):
    tool, begun = function(parameters={"type": "object"}), '<tool_call>\n{"name": "f", "arguments": {"any": 1}}'
    (output,) = continued(llm, begun, replace(WILD, n=1), tools=[tool], tool_choice=tool).outputs
    assert calls_of(output) == [("f", '{"any": 1}')]


PERSON = {
    "properties": {"name": {"enum": ["Ada", "Alan"]}, "age": {"const": 36}},
    "required": ["name", "age"],
    "additionalProperties": False,
    "type": "object",
}


def continued(llm, prefilled, params, **options):
    messages = [*ASK, {"role": "assistant", "content": prefilled}]
    return llm.chat(messages, params, continue_final_message=True, **options)[0]


@pytest.mark.parametrize(
    ("before", "begun"),
    [
        ("", "{"),
        ("", '{"name": "Ad'),
        ("", '{"name":"Ada",'),
        ("", '{\n  "name": '),
        ("", '{"name": "Ada", "age": 36}'),
        ("<think>Hm.</think>\n\n", '{"name'),
        ("```json\n", "{"),
        ("Here it is: ", ""),
    ],
)
def test_a_schema_continues_the_json_that_was_prefilled(llm, before, begun):
    params = replace(WILD, n=2, structured_outputs={"json": PERSON})
    for output in continued(llm, before + begun, params).outputs:
        assert json.loads(begun + output.text) in [{"name": "Ada", "age": 36}, {"name": "Alan", "age": 36}]


def test_a_regex_continues_what_was_prefilled_and_json_that_cannot_fit_is_refused(llm):
    params = replace(WILD, n=1, structured_outputs={"regex": r"\d{3}-\d{4}"})
    assert re.fullmatch(r"\d{4}", continued(llm, "555-", params).outputs[0].text)
    with pytest.raises(InvalidRequestError, match="cannot be continued into JSON that fits"):
        continued(llm, '{"colour": ', replace(params, structured_outputs={"json": PERSON}))


def test_a_prefilled_tool_call_is_finished_and_reported_whole(llm):
    begun = '<tool_call>\n{"name": "roll", "arguments": {"sides": 2'
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    (output,) = continued(llm, begun, replace(WILD, n=1), **options).outputs
    assert (output.text, calls_of(output)) == ("", [("roll", '{"sides": 20}')])


def test_prefilled_reasoning_goes_on_as_reasoning(llm):
    bias = {llm.ids("</think>"): 4}
    params = replace(WILD, n=2, temperature=1, logit_bias=bias, structured_outputs={"choice": ["yes"]})
    result = continued(llm, "<think>Let me", params)
    assert result.prompt.endswith("<assistant><think>Let me")
    assert llm.ids("<think>") in result.prompt_token_ids
    assert [output.text for output in result.outputs] == ["yes", "yes"]
    assert any(output.reasoning for output in result.outputs)


def test_max_tokens_is_a_cap_in_a_chat_and_must_fit_after_a_prompt(llm):
    long = [{"role": "user", "content": "x" * 2010}]
    (result,) = llm.chat(long, greedy(32000))
    assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == 2048
    with pytest.raises(InvalidRequestError, match="lower max_tokens"):
        llm.generate("x", greedy(32000))
    with pytest.raises(InvalidRequestError, match="lower min_tokens"):
        llm.chat(long, SamplingParams(max_tokens=32000, min_tokens=100))


def test_the_callers_tokenizer_is_the_models_and_using_it_does_not_affect_the_engine(llm):
    tokenizer, text = llm.get_tokenizer(), "one two three"
    token_ids = tokenizer.encode(text)
    assert len(tokenizer.encode(text, truncation=True, max_length=3)) == 3
    assert llm.generate(text, greedy(1))[0].prompt_token_ids == token_ids
