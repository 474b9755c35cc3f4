"""gpt-oss's format: its replies' messages, their grammar, its prompts, and the three chat APIs."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.api.http.serving import in_thread
from tests.runtime.text.chat.templates import HARMONY, parse_reply, prompt_of, reply_spec, source_of, tokenizer_with
from tests.runtime.text.chat.test_tool_calls import DICE, ROLL, engine
from tests.runtime.text.chat.test_tool_formats import ASK, TOOLS, accepts, calls_of, streamed_calls, tool
from vattn import Chat, InvalidRequestError

MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
REMARK = f"<|channel|>commentary<|message|>One moment.{NEXT}"
CALL = '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"count": 1}'
CALLED = [("edit", {"count": 1})]
REPLIES = {  # each one's reasoning, answer and tool calls
    f"{THOUGHT}{FINAL} a < b <|return|>": ("Hm.", " a < b ", []),
    f"{FINAL}Yes.": ("", "Yes.", []),
    f"{THOUGHT}{THOUGHT}{REMARK}<|channel|>final <|constrain|>json<|message|>1": ("Hm.\n\nHm.", "One moment.\n\n1", []),
    f"{THOUGHT}{CALL}": ("Hm.", "", CALLED),
    f"{THOUGHT}{REMARK}{CALL}<|call|><|start|>assistant{CALL}": ("Hm.", "One moment.", CALLED * 2),
    ' to=functions.edit<|channel|>commentary json<|message|>{"count": 1}': ("", "", CALLED),
    '<|channel|>analysis to=edit<|channel|>commentary<|message|>{"count": 1}': ("", "", CALLED),
    f"<|channel|>analysis<|message|>Hm.{FINAL}No end marker.": ("Hm.", "No end marker.", []),
    "today has no header": ("", "today has no header", []),
    "to": ("", "to", []),
    f"{THOUGHT}<|channel|>final No message marker.": ("Hm.", "No message marker.", []),
    f"{THOUGHT}<|channel|>comment": ("Hm.", "", []),
}


@pytest.fixture(params=["own", "published"], scope="module")
def tokenizer(request):
    return tokenizer_with(HARMONY if request.param == "own" else source_of("gptoss"), MARKERS)


def test_it_is_detected_by_more_than_its_end_marker(tokenizer):
    assert tokenizer.chat_template.describe() == {
        "tool calls": "openai",
        "reasoning": "<|channel|>analysis<|message|>...<|end|>",
    }
    assert tokenizer_with("{{ messages[0].content }}<|end|>").chat_template.describe()["reasoning"] == "none"


@pytest.mark.parametrize("markers", [MARKERS, ()], ids=["special markers", "plain markers"])
@pytest.mark.parametrize("text", REPLIES)
@settings(max_examples=5)
@given(st.lists(st.integers(0, 200), max_size=8))
def test_a_reply_gives_the_same_parts_however_it_is_split(markers, text, cuts):
    tokenizer = tokenizer_with(HARMONY, markers)
    reply = reply_spec(tokenizer, Chat(ASK, tools=TOOLS))
    for output in (parse_reply(tokenizer, reply, text, each, deltas=True) for each in (cuts, None)):
        assert (output.reasoning, output.text, calls_of(output)) == REPLIES[text]
        assert output.finish_reason == ("tool_calls" if output.tool_calls else "stop")
        assert streamed_calls(output) == [[call.id, call.name, call.arguments] for call in output.tool_calls]


def test_a_call_of_an_unknown_tool_stays_in_the_content_and_stop_strings_skip_the_reasoning(tokenizer):
    reply = reply_spec(tokenizer, Chat(ASK, tools=TOOLS))
    output = parse_reply(tokenizer, reply, CALL.replace("edit", "other"))
    assert (output.tool_calls, "other" in output.text, output.text.endswith('{"count": 1}')) == ([], True, True)
    output = parse_reply(tokenizer, reply, f"{THOUGHT}{FINAL}Yes. No.", stop=["."])
    assert (output.reasoning, output.text) == ("Hm.", "Yes")


def test_the_grammar_has_the_models_own_headers(tokenizer):
    forced, strict = Chat(ASK, tools=TOOLS, tool_choice="required"), Chat(ASK, tools=[tool("edit", DICE, strict=True)])
    call = CALL.replace('"count": 1', '"sides": 6')
    assert [accepts(tokenizer, forced, each) for each in (CALL, THOUGHT + CALL, REMARK + CALL, FINAL)] == [1, 1, 0, 0]
    replies = THOUGHT + REMARK + call, THOUGHT + FINAL + "Any text.", THOUGHT + CALL, "Any text."
    assert [accepts(tokenizer, strict, each) for each in replies] == [1, 1, 0, 0]


def test_a_continued_message_goes_on_in_its_channel(tokenizer):
    for content, text, parts in [
        ("It is", " so.", ("", " so.")),
        (THOUGHT.removesuffix(NEXT), f"!{NEXT}{FINAL}Yes", ("!", "Yes")),
    ]:
        chat = Chat([*ASK, {"role": "assistant", "content": content}], continue_final_message=True)
        assert prompt_of(tokenizer, chat).endswith("assistant" + FINAL * (content == "It is") + content)
        output = parse_reply(tokenizer, reply_spec(tokenizer, chat), text)
        assert (output.reasoning, output.text) == parts


def test_the_reasoning_of_tool_calls_goes_back_until_the_model_has_answered(tokenizer):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("edit", "edit.undo")]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls]
    loop = [*ASK, {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": calls}, *results]
    prompt = prompt_of(tokenizer, Chat(loop, tools=TOOLS))
    assert f"analysis<|message|>Hm.\n\nWait.{NEXT} to=functions.edit<|channel|>" in prompt
    assert prompt.count("done") == prompt.count("<|call|>") == 2
    later = prompt_of(tokenizer, Chat([*loop, {"role": "assistant", "reasoning": "Hm.", "content": "Ok."}, *ASK]))
    assert ("Hm." in later, "Wait." in later) == (False, True)


def test_a_parameter_may_have_a_default_of_any_type(tokenizer):
    properties = {
        "a": {"type": "integer", "enum": [1, 2], "default": 1},
        "b": {"oneOf": [{"type": "null"}, {"type": "string"}], "default": None},
        "c": {"type": "string", "enum": ["cm"], "default": "cm"},
        "d": {"type": "boolean", "default": True},
        "e": True,
    }
    prompt = prompt_of(tokenizer, Chat(ASK, tools=[tool("f", {"type": "object", "properties": properties})]))
    assert re.findall(r"// default: (1|null|cm|true)", prompt) == ["1", "null", "cm", "true"]


def test_every_effort_becomes_one_of_the_models_three(tokenizer):
    for effort, shown in (None, "medium"), ("none", "low"), ("low", "low"), ("max", "high"):
        assert f"Reasoning: {shown}" in prompt_of(tokenizer, Chat(ASK, reasoning_effort=effort))
    assert "Reasoning: low" in prompt_of(tokenizer, Chat(ASK, chat_template_kwargs={"enable_thinking": False}))
    with pytest.raises(InvalidRequestError, match="reasoning_effort must be one of none, minimal, low"):
        prompt_of(tokenizer, Chat(ASK, reasoning_effort="huge"))


@pytest.mark.slow
def test_each_chat_api_returns_the_reasoning_and_then_a_tool_call_or_an_answer(tmp_path, monkeypatch):
    """The model is random. A grammar holds it to the format, and a bias makes it reason briefly."""
    with engine(tmp_path, HARMONY, MARKERS) as llm, in_thread(llm) as site:
        prepare_all, bias = llm._frontend.prepare_all, {llm.ids("a"): 100, llm.ids("<|end|>"): 50}
        prompts = []

        def biased(pairs, *more, **options):
            ((prompt, params),) = pairs
            prompts.append(prompt_of(llm._frontend.tokenizer, prompt))
            params = replace(params, temperature=0, logit_bias=bias, frequency_penalty=2.0, max_tokens=200)
            return prepare_all([(prompt, params)], *more, **options)

        monkeypatch.setattr(llm._frontend, "prepare_all", biased)
        client, ask = site.openai(), {"model": "first", "messages": ASK}
        chat = client.chat.completions.create(**ask, tools=[ROLL], tool_choice="required", reasoning_effort="high")
        message = chat.choices[0].message
        thought, arguments = message.reasoning, json.loads(message.tool_calls[0].function.arguments)
        assert ("a" in thought, message.content, arguments["sides"] in (6, 20)) == (True, None, True)

        roll = {"type": "function", "name": "roll", "parameters": DICE}
        options = {"tools": [roll], "tool_choice": "required", "reasoning": {"effort": "high"}}
        reasoning, call = client.responses.create(model="first", input="Go.", **options).output
        assert (reasoning.content[0].text, json.loads(call.arguments)) == (thought, arguments)

        options = {"tools": [{"name": "roll", "input_schema": DICE}], "tool_choice": {"type": "any"}}
        options |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
        with site.anthropic().messages.stream(**ask, **options, max_tokens=200) as stream:
            thinking, use = stream.get_final_message().content
        assert (thinking.thinking, use.input) == (thought, arguments)
        assert [prompt[:15] for prompt in prompts] == ["Reasoning: high"] * 3

        answer = client.chat.completions.create(**ask, extra_body={"structured_outputs": {"choice": ["yes"]}})
        assert (answer.choices[0].message.content, "a" in answer.choices[0].message.reasoning) == ("yes", True)
