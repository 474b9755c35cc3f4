"""Checks responses and events against the openai package's types, and scripts what a model writes."""

import asyncio
import random

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from tests.runtime.api.http.serving import strict_json

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Today's weather", "parameters": CITY}
TEXT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def text_of(item):
    return item[TEXT_FIELDS[item["type"]]] if item["type"] in TEXT_FIELDS else item["content"][0]["text"]


def summary(response):
    return [(item["type"], item["status"], text_of(item)) for item in response["output"]]


def checked_events(data):
    """A whole stream's events. They must be valid, numbered, in order, and add up to the last one's response."""
    *texts, end = data.decode().split("\n\n")
    assert end == ""
    events = []
    for number, text in enumerate(texts):
        name, line = text.splitlines()
        events.append(event := strict_json(line.removeprefix("data: ")))
        assert not EVENT.validate_python(event, strict=True).model_extra
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1]["response"]
    assert (events[-1]["type"], response["id"]) == (f"response.{response['status']}", events[0]["response"]["id"])
    if response["status"] != "failed":
        indices = [event["output_index"] for event in events[2:-1]]
        assert (indices, {*indices}) == (sorted(indices), {*range(len(response["output"]))})
        for index, item in enumerate(response["output"]):
            _check_item(item, [event for event in events if event.get("output_index") == index])
    return events


def _check_item(item, events):
    assert all((event.get("item_id") or event["item"]["id"]) == item["id"] for event in events)
    deltas = [event["delta"] for event in events if "delta" in event]
    kinds = [event["type"].removeprefix("response.") for event in events if "delta" not in event]
    if item["type"] in TEXT_FIELDS and item["status"] == "incomplete":
        assert kinds == ["output_item.added"]
        return
    between = {
        "message": ["content_part.added", "output_text.done", "content_part.done"],
        "reasoning": ["content_part.added", "reasoning_text.done", "content_part.done"],
        "function_call": ["function_call_arguments.done"],
        "custom_tool_call": ["custom_tool_call_input.done"],
    }[item["type"]]
    assert kinds == ["output_item.added", *between, "output_item.done"]
    assert ("".join(deltas), events[-1]["item"]) == (text_of(item), item)


def respond(site, stream=False, **body):
    """The checked response to a body."""
    status, data = site.send(PATH, body | {"stream": stream})
    assert status == 200, data
    response = checked_events(data)[-1]["response"] if stream else strict_json(data)
    Response.model_validate(response, strict=True)
    return response


class Script:
    """Stands in for the engine, and writes `reply` in random groups of tokens. A random model cannot reason."""

    def __init__(self, tokenizer):
        self.reply, self.prompts, self.error, self.most_tokens = "Fine.", [], None, 8
        self._tokenizer, self._random, self._tasks = tokenizer, random.Random(0), []

    def tokens(self, text):
        return self._tokenizer.backend.encode(text, add_special_tokens=False).ids

    def submit(self, generations):
        self.prompts.append(generations[0].prompt)
        self._tasks.append(asyncio.create_task(self._write(generations[0].requests[0])))

    async def _write(self, request):
        whole = self.tokens(self.reply) + ([] if self.error else [min(request.stop_ids)])
        tokens = whole[: request.max_length - request.prompt_length]
        finish_reason = "stop" if tokens == whole else "length"
        while tokens:
            count = self._random.randint(1, self.most_tokens)
            request.tokens.extend(tokens[:count])
            if not (tokens := tokens[count:]) and not self.error:
                request.finish_reason = finish_reason
            request.notify()
            await asyncio.sleep(0.001)
        if self.error:
            await asyncio.sleep(0.05)
            request.engine_error, request.finish_reason = self.error, "error"
            request.notify()
