"""The openai package and an agent framework, on real weights."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.runtime.api.http.serving import KEY, in_thread
from tests.runtime.api.responses.support import WEATHER

QUESTION, FORECAST = "What is the weather in Paris?", "It is snowing in Paris."


@pytest.fixture(scope="module")
def site(smollm2):
    with in_thread(smollm2) as site:
        yield site


@pytest.fixture(scope="module")
def client(site):
    options = {"base_url": f"{site.url}/v1", "api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(**options) as client:
        yield client


def test_a_tool_makes_the_round_trip_streamed_and_not(client):
    options = {"model": "first", "temperature": 0, "max_output_tokens": 40, "tools": [WEATHER]}
    with client.responses.stream(input=QUESTION, tool_choice={"type": "function", "name": "weather"}, **options) as it:
        first = it.get_final_response()
    (call,) = first.output
    assert (first.status, call.name, json.loads(call.arguments)) == ("completed", "weather", {"city": "Paris"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    answer = client.responses.create(input=[result], previous_response_id=first.id, **options)
    assert "snow" in answer.output_text
    assert client.responses.retrieve(answer.id) == answer
    client.responses.delete(answer.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(answer.id)


def test_a_pydantic_model_is_parsed(client):
    class Answer(pydantic.BaseModel):
        friendly: bool

    response = client.responses.parse(model="first", input="Hi", text_format=Answer, temperature=0)
    assert isinstance(response.output_parsed, Answer)


def test_openai_agents_completes_a_tool_loop(site):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Rome"]) -> str:
        """Today's weather"""
        asked.append(city)
        return FORECAST

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key=KEY, max_retries=0) as client:
            settings = agents.ModelSettings(temperature=0, max_tokens=60, tool_choice="weather")  # For the first turn.
            model = agents.OpenAIResponsesModel("first", client)
            agent = agents.Agent("forecaster", tools=[weather], model=model, model_settings=settings)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=2)
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert "snow" in asyncio.run(run())
    assert asked == ["Paris"]
