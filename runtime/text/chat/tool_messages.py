"""Puts a chat's tools, earlier tool calls and their results in the form that its template needs."""

import hashlib
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief, checked_object, checked_text
from vattn.runtime.text.chat.probe import JsonObjects, ToolSupport
from vattn.runtime.text.chat.tool_call_parser import ID_LENGTH
from vattn.runtime.text.tool_formats.base import ToolFormat
from vattn.runtime.text.tool_formats.hermes import HERMES
from vattn.runtime.text.tool_formats.json_values import to_json

INSTRUCTIONS = "You can call these tools:\n{tools}\n\nTo call one, write:\n{example}"
RESULT_INSTRUCTIONS = "\nIts result comes back in <tool_response> tags."


def with_checked_tool_calls(where: str, message: dict[str, Any]) -> dict[str, Any]:
    """Return the message with each tool call's arguments as an object.

    An empty `tool_calls` is removed, because some templates only test whether the key is there.
    """
    message = dict(message)
    if not isinstance(calls := message.pop("tool_calls", None), list | tuple | None):
        raise InvalidRequestError(f"{where}.tool_calls must be a list, not {brief(calls)}.")
    if calls:
        message["tool_calls"] = [_checked_call(f"{where}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    return message


def _checked_call(where: str, call: object) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise InvalidRequestError(f"{where} must be an object with a function, not {brief(call)}.")
    name = checked_text(f"{where}.function.name", function.get("name"))
    arguments = _checked_arguments(f"{where}.function.arguments", function.get("arguments"))
    return {**call, "type": call.get("type") or "function", "function": {"name": name, "arguments": arguments}}


def _checked_arguments(where: str, given: object) -> dict[str, Any]:
    if not isinstance(given, str):
        return {} if given is None else checked_object(where, given)
    if checked_text(where, given).strip() in ("", "null"):
        return {}
    try:
        return checked_object(where, given)
    except InvalidRequestError:
        # A model wrote this, and the client sends it back with every later turn, so a refusal would end the
        # conversation for good. Templates need an object, and this one shows the model what went wrong.
        return {"invalid_json": given}


def adapt_to_template(messages: JsonObjects, tools: JsonObjects, support: ToolSupport) -> JsonObjects:
    """Rewrite what the template would refuse, and write into the messages' content what it would ignore."""
    format = support.format or HERMES
    if not support.writes_calls:
        messages = [_with_calls_in_content(message, format) for message in messages]
    if support.needs_short_ids:
        messages = _with_short_ids(messages)
    if support.writes_calls and not support.writes_several_calls:
        messages = _with_one_call_per_message(messages)
    if support.writes_text_after_results:
        messages = [part for message in messages[:-1] for part in _text_and_calls(message)] + messages[-1:]
    if support.needs_arguments_as_text:
        messages = [_with_arguments_as_text(message) for message in messages]
    if not support.writes_results:
        messages = _with_results_as_user_messages(messages)
    if tools and not support.lists_tools:
        messages = _with_instructions(messages, tools, format, support.writes_results)
    return messages


def _with_calls_in_content(message: dict[str, Any], format: ToolFormat) -> dict[str, Any]:
    message = dict(message)
    if calls := message.pop("tool_calls", None):
        written = format.write_calls([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        message["content"] = "\n".join(filter(None, [message["content"], written]))
    return message


def _with_short_ids(messages: JsonObjects) -> JsonObjects:
    """An id always maps to the same short one, so the prefix cache still matches on the next turn."""
    rewritten: JsonObjects = []
    unanswered: deque[str] = deque()  # for results that have no id
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call | {"id": _short_id(call.get("id") or f"{index}.{i}")}
                for i, call in enumerate(message["tool_calls"])
            ]
            message, unanswered = message | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif message["role"] == "tool":
            next_in_order = unanswered.popleft() if unanswered else index
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or next_in_order)}
        rewritten.append(message)
    return rewritten


def _short_id(given: object) -> str:
    if re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", str(given)):
        return str(given)
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]


def _with_one_call_per_message(messages: JsonObjects) -> JsonObjects:
    """Turn a message with several tool calls into one message for each, followed by its own result."""
    rewritten: JsonObjects = []
    remaining = deque(messages)
    while remaining:
        message = remaining.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            rewritten.append(message)
            continue
        turns = [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [message | {"tool_calls": calls[:1]}]
        index_by_id = {str(call.get("id")): index for index, call in enumerate(calls)}
        has_distinct_ids, count = len(index_by_id) == len(calls), 0
        while remaining and remaining[0]["role"] == "tool":
            result, in_order = remaining.popleft(), min(count, len(calls) - 1)
            index = index_by_id.get(str(result.get("tool_call_id")), in_order) if has_distinct_ids else in_order
            turns[index].append(result)
            count += 1
        rewritten += (each for turn in turns for each in turn)
    return rewritten


def _text_and_calls(message: dict[str, Any]) -> JsonObjects:
    """Give the text beside tool calls a message of its own, before them. The reasoning stays before the text.

    Gemma 4's template would take that text for the answer to the results. It would close the turn, and open no other.
    """
    if not ("tool_calls" in message and message["content"].strip()):
        return [message]
    text = dict(message)
    return [text, {"role": message["role"], "content": "", "tool_calls": text.pop("tool_calls")}]


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _with_results_as_user_messages(messages: JsonObjects) -> JsonObjects:
    """Consecutive results become one message, because some templates demand that the roles alternate."""
    rewritten: JsonObjects = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = rewritten.pop()["content"] + "\n" if previous.get("role") == "tool" else ""
            message = {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
        rewritten.append(message)
    return rewritten


def _with_instructions(
    messages: JsonObjects, tools: JsonObjects, format: ToolFormat, template_writes_results: bool
) -> JsonObjects:
    """List the tools in the system message, with an example of a tool call."""
    example = format.write_calls(
        [("its name", {"an argument's name": "its value"} if format.xml_arguments else "{...}")]
    )
    text = INSTRUCTIONS.format(tools="\n".join(to_json(tool["function"]) for tool in tools), example=example)
    if not template_writes_results:
        text += RESULT_INSTRUCTIONS
    if messages[0]["role"] == "system":
        text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
    return [{"role": "system", "content": text}, *messages]
