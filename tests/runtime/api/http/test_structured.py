"""Schemas and tools through the openai package, on real weights."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from tests.runtime.api.http.serving import HELLO, in_thread


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, SMALL = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(mood={"enum": ["glad", "sad", None]}, sure={"type": "boolean"}),
    record(day={"type": "string", "format": "date"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(share={"type": "number", "minimum": 0, "exclusiveMaximum": 1}),
    record(text={"type": "string"}),
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"const": "é"}, WORD], "items": False, "minItems": 2},
    {"anyOf": [record(a=SMALL), record(b=WORD)]},
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
]
CITY = record(city={"enum": ["Paris", "Rome"]})
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def client(smollm2):
    with in_thread(smollm2) as site, site.openai() as client:
        yield client


def test_fifty_sampled_replies_match_their_schemas(client):
    def ask(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": True}}
        options = {"n": 5, "seed": 0, "max_tokens": 32, "response_format": wanted}
        choices = client.chat.completions.create(model="first", messages=HELLO, **options).choices
        return [(schema, choice) for choice in choices]

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        replies = [reply for replies in pool.map(ask, SCHEMAS) for reply in replies]
    whole = [(schema, choice) for schema, choice in replies if choice.finish_reason != "length"]
    assert len(replies) == 50
    assert len(whole) >= 30  # two of the schemas can run on for ever
    for schema, choice in whole:
        jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())


def test_a_pydantic_model_any_object_and_vllms_field(client):
    class Answer(pydantic.BaseModel):
        friendly: bool

    options = {"model": "first", "temperature": 0, "max_tokens": 12}
    parsed = client.chat.completions.parse(messages=HELLO, response_format=Answer, **options)
    assert isinstance(parsed.choices[0].message.parsed, Answer)
    free = client.chat.completions.create(messages=HELLO, response_format={"type": "json_object"}, **options)
    assert free.choices[0].message.content.startswith("{")
    choice = {"structured_outputs": {"choice": [" Rome", " Paris"]}}
    reply = client.completions.create(prompt="The capital of France is", extra_body=choice, **options)
    assert reply.choices[0].text == " Paris"


def test_a_forced_call_makes_the_round_trip_streamed_or_not(client):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"model": "first", "temperature": 0, "max_tokens": 40, "tools": [WEATHER]}
    forced = {"messages": messages, "tool_choice": {"type": "function", "function": {"name": "weather"}}, **options}
    choice = client.chat.completions.create(**forced).choices[0]
    with client.chat.completions.stream(**forced) as stream:
        streamed = stream.get_final_completion().choices[0]
    for each in (choice, streamed):
        (call,) = each.message.tool_calls
        assert (each.finish_reason, each.message.content or None) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "It is snowing in Paris."}
    answer = client.chat.completions.create(messages=[*messages, choice.message, result], **options).choices[0]
    assert "snow" in answer.message.content


def test_streamed_calls_are_numbered_within_each_choice(site):
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": "required", "n": 2, "seed": 0, "max_tokens": 90}
    chunks = site.ok("/v1/chat/completions", body | {"stream": True, "logit_bias": {"2": -100}})
    for index in range(2):
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        numbers = [call["index"] for delta in deltas for call in delta.get("tool_calls", ()) if "id" in call]
        assert numbers == list(range(max(len(numbers), 2)))


def test_a_tool_call_that_is_cut_off_has_streamed_its_start_and_is_not_complete(site):
    tools = [{"type": "function", "function": {"name": "f", "parameters": record(text=WORD | {"minLength": 12})}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    body |= {"temperature": 0, "max_tokens": 60}
    whole = site.ok("/v1/chat/completions", body | {"return_token_ids": True})["choices"][0]
    arguments = whole["message"]["tool_calls"][0]["function"]["arguments"]

    cut = body | {"stream": True, "max_tokens": len(whole["token_ids"]) - 3}  # inside the closing marker
    choices = [choice for chunk in site.ok("/v1/chat/completions", cut) for choice in chunk["choices"]]
    functions = [call["function"] for choice in choices for call in choice["delta"].get("tool_calls", ())]
    assert (functions[0]["name"], "".join(each["arguments"] for each in functions)) == ("f", arguments[:-1])
    assert choices[-1]["finish_reason"] == "length"
    assert not any(choice["delta"].get("content") for choice in choices)
