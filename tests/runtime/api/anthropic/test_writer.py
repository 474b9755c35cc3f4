"""A model's text goes through the real parser to the writers, however it is split and wherever it is cut off."""

import json
from types import SimpleNamespace

import anthropic
import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.api.anthropic.checking import streamed_message, whole_message
from tests.runtime.text.chat.templates import OWN, reply_spec, tokenizer_with
from vattn import CompletionOutput, SamplingParams
from vattn.runtime.api.anthropic.writer import MessageWriter, StreamWriter
from vattn.runtime.api.calls.adapter import CallContext
from vattn.runtime.api.calls.events import Start, Usage, events_of
from vattn.runtime.prompts import Chat
from vattn.runtime.text.output_parser import OutputParser

CONTEXT = CallContext(SimpleNamespace(engine=SimpleNamespace(max_model_len=1000)), "model")
CHAT = Chat([{"role": "user", "content": "Hi"}], tools=[{"type": "function", "function": {"name": "f"}}])
INPUTS = [{"a": {"b": "x y"}}, {}]
FIRST, SECOND = (f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': each})}\n</tool_call>" for each in INPUTS)
REPLY = f"<think>Hm, é.</think>Look.{FIRST}And then:{SECOND}Bye."
cuts = st.sets(st.integers(1, len(REPLY)), max_size=8)


def written(text, cuts=None, finish_reason="stop"):
    """The message, which is streamed if there are `cuts`."""
    return (whole_message if cuts is None else streamed_message)(response_text(text, cuts, finish_reason))


def response_text(text, cuts, finish_reason):
    tokenizer, stream = tokenizer_with(OWN["hermes"], reasoning_parser="qwen3"), cuts is not None
    token_ids, ends = tokenizer.encode(text, add_special_tokens=False), [*sorted(cuts or ()), None]
    parser = OutputParser(tokenizer, [], SamplingParams(), (), reply_spec(tokenizer, CHAT), stream)
    writer, parts = (StreamWriter if stream else MessageWriter)(CONTEXT, len(token_ids)), []
    for start, end in zip([0, *ends], ends, strict=False):
        piece = CompletionOutput(0, token_ids=token_ids[start:end], finish_reason=None if end else finish_reason)
        parser.parse(piece)
        parts += writer.write(0, [Start(None, [], [])] * (start == 0) + events_of(piece, stream), Usage(5))
    return "".join(parts + writer.end(Usage(5, 0, len(token_ids))))


@settings(max_examples=60)
@given(st.none() | st.just(range(1, len(REPLY))) | cuts)
def test_every_split_gives_the_same_thinking_text_and_tool_calls(cuts):
    message = written(REPLY, cuts)
    thinking, *blocks = message["content"]
    assert (thinking["thinking"], bool(thinking["signature"])) == ("Hm, é.", True)
    assert "".join(block["text"] for block in blocks if block["type"] == "text") == "Look.And then:Bye."
    assert [block["input"] for block in blocks if block["type"] == "tool_use"] == INPUTS
    assert message["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("ending", "finish_reason", "stop_reason"),
    [("", "length", "max_tokens"), ("", "stop", "end_turn"), ("\x01 Oh.", "length", "max_tokens")],
)
def test_a_tool_call_that_is_cut_off_or_broken_never_looks_complete(ending, finish_reason, stop_reason):
    began = 0
    for length in range(1, FIRST.index("}}") + 2):
        text = FIRST[:length] + ending
        whole, streamed = written(text, None, finish_reason), written(text, range(5, len(text), 5), finish_reason)
        assert (whole["stop_reason"], streamed["stop_reason"]) == (stop_reason, stop_reason)
        assert [block["type"] for block in whole["content"]] == ["text"]
        for block in (block for block in streamed["content"] if block["type"] == "tool_use"):
            began += 1
            with pytest.raises(json.JSONDecodeError):
                json.loads(block["partial_json"])
    assert began > 20


def test_the_clients_stream_helpers_read_on_after_a_broken_tool_call():
    broken = FIRST.replace("}}}", "}} oops")
    text = f"{broken}Again.{broken}{SECOND}Bye."
    events = response_text(text, range(1, len(text)), "stop")
    assert [block.get("partial_json") for block in streamed_message(events)["content"]].count('{"a": {"b": "x y"}') == 2
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=events))
    with anthropic.Anthropic(
        base_url="http://127.0.0.1", api_key="-", http_client=httpx2.Client(transport=transport)
    ) as client:
        for messages in (client.messages, client.beta.messages):
            with messages.stream(model="model", messages=CHAT.messages, max_tokens=1) as stream:
                message = stream.get_final_message()
            assert (message.stop_reason, message.content[-1].text) == ("end_turn", "Bye.")
    assert [block.input for block in message.content if block.type == "tool_use"] == [{}]  # Only the complete one.
