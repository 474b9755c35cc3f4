"""Reads responses, and holds them strictly to the types of the anthropic package, beta and not."""

import json

from anthropic import types
from anthropic.types import beta
from pydantic import BaseModel, TypeAdapter

from tests.runtime.api.http.serving import strict_json

MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
EVENT, BETA_EVENT = TypeAdapter(types.RawMessageStreamEvent), TypeAdapter(beta.BetaRawMessageStreamEvent)
DELTA_FIELDS = {"text": {"text"}, "thinking": {"thinking", "signature"}, "tool_use": {"partial_json"}}


def unknown_fields(value):
    """The package's models let them pass."""
    if isinstance(value, BaseModel):
        return {*(value.model_extra or ())}.union(*map(unknown_fields, vars(value).values()))
    return set().union(*map(unknown_fields, value)) if isinstance(value, list) else set()


def checked(data, *models):
    for model in models:
        assert not unknown_fields(model.model_validate_json(data, strict=True))
    return strict_json(data)


def whole_message(data):
    return checked(data, types.Message, beta.BetaMessage)


def error_of(data):
    return checked(data, types.ErrorResponse)["error"]


def stream_events(text):
    *chunks, end = text.split("\n\n")
    assert end == ""
    events = []
    for chunk in chunks:
        name, data = chunk.splitlines()
        events.append(strict_json(data := data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
        if name == "event: error":
            error_of(data)
        else:
            assert unknown_fields(EVENT.validate_json(data, strict=True)) <= {"incomplete"}
            assert not unknown_fields(BETA_EVENT.validate_json(data, strict=True))
    return events


def streamed_message(text):
    """The message that a stream builds. An incomplete tool call keeps its `partial_json`."""
    first, *events, delta, stop = stream_events(text)
    assert [each["type"] for each in (first, delta, stop)] == ["message_start", "message_delta", "message_stop"]
    message, block, unfinished = first["message"], None, []
    assert (message["content"], message["stop_reason"]) == ([], None)
    for event in events:
        if block and block["type"] == "tool_use" and (event.get("incomplete") or "content_block" in event):
            unfinished.append(len(message["content"]))
            message["content"].append(block)
            block = None
        if event.get("incomplete"):
            assert event["index"] == unfinished.pop()
            continue
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            (field,) = event["delta"].keys() - {"type"}
            assert field in DELTA_FIELDS[block["type"]]
            block[field] = block.get(field, "") + event["delta"][field]
        else:
            if block["type"] == "tool_use":
                block["input"] = json.loads(block.pop("partial_json"))
            message["content"].append(block)
            block = None
    assert (block, unfinished) == (None, [])
    assert message["usage"] | {"output_tokens": 0} == delta["usage"] | {"output_tokens": 0}
    return message | delta["delta"] | {"usage": delta["usage"]}


def reply(site, body, path=MESSAGES, **headers):
    status, data = site.send(path, body, **headers)
    assert status == 200, data
    return streamed_message(data.decode()) if body.get("stream") else whole_message(data)


def refusal(site, *args, status=400, kind="invalid_request_error", **options):
    got, data = site.send(*args, **options)
    assert (got, error_of(data)["type"]) == (status, kind), data
    return error_of(data)["message"]
