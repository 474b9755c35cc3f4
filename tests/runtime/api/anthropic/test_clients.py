"""The anthropic package and an agent framework, on real weights."""

import asyncio
from typing import Literal

import pydantic
import pytest

from tests.runtime.api.http.serving import HELLO, KEY, in_thread

QUESTION = "What is the weather in Paris?"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather", "input_schema": SCHEMA}
OPTIONS = {"model": "first", "max_tokens": 40, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def site(smollm2):
    with in_thread(smollm2) as site:
        yield site


@pytest.fixture(scope="module")
def client(site):
    with site.anthropic() as client:
        yield client


def test_a_tool_call_makes_the_round_trip_streamed_or_not(client):
    messages, options = [{"role": "user", "content": QUESTION}], OPTIONS | {"tools": [WEATHER]}
    forced = options | {"messages": messages, "tool_choice": {"type": "tool", "name": "weather"}}
    whole = client.messages.create(**forced)
    with client.beta.messages.stream(**forced) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        (block,) = message.content
        assert (message.stop_reason, block.name, block.input) == ("tool_use", "weather", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": whole.content[0].id, "content": "It is snowing in Paris."}
    messages += [{"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    with client.messages.stream(messages=messages, **options | {"max_tokens": 12}) as stream:
        assert "snow" in stream.get_final_text()
        usage = stream.get_final_message().usage
    counted = client.messages.count_tokens(model="first", messages=messages, tools=[WEATHER])
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_a_prefill_and_a_pydantic_model(client):
    class Answer(pydantic.BaseModel):
        friendly: bool

    assert isinstance(client.messages.parse(messages=HELLO, output_format=Answer, **OPTIONS).parsed_output, Answer)
    prefill = {"role": "assistant", "content": "The capital of France is"}
    message = client.messages.create(messages=[*HELLO, prefill], stop_sequences=[".", ","], **OPTIONS)
    assert (message.content[0].text, message.stop_reason) == (" Paris", "stop_sequence")


def test_pydantic_ai_completes_a_tool_loop(site, monkeypatch):
    for name in ("PYDANTIC_AI_NO_BANNER", "PYDANTIC_AI_NO_VERSION_CHECK"):
        monkeypatch.setenv(name, "1")
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    asked = []

    def weather(city: Literal["Paris", "Rome"]) -> str:
        """Today's weather"""
        asked.append(city)
        return f"It is snowing in {city}."

    def settings(_):  # So small a model calls a tool only when it must.
        step = {"max_tokens": 12} if asked else {"max_tokens": 40, "tool_choice": ["weather"]}
        # It sends a temperature only to this version of the API.
        return step | {"temperature": 0, "extra_headers": {"anthropic-version": "2023-06-01"}}

    async def run():
        model = AnthropicModel("first", provider=AnthropicProvider(base_url=site.url, api_key=KEY))
        agent = pydantic_ai.Agent(model, tools=[weather], model_settings=settings)
        agent.instrument = False
        async with agent:
            return await agent.run(QUESTION)

    assert "snow" in asyncio.run(run()).output
    assert asked == ["Paris"]
