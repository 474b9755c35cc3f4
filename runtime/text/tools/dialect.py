"""What a chat template knows of tools, and conversations put in its terms."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief, checked_object, checked_text
from vattn.runtime.text.tools.formats import FORMATS, HERMES, Format

Objects = list[dict[str, Any]]

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "its name", "arguments": {{...}}}}
</tool_call>
Its result comes back in <tool_response> tags."""


@dataclass(frozen=True)
class Dialect:
    format: Format | None  # None if the template has one that is not known here
    native: bool  # if not, the template ignores tools, so they are spelled out in the messages

    def arrange(self, messages: Objects, tools: Objects, guard: Callable[[Any], Any]) -> tuple[Objects, Objects | None]:
        """The messages and the tools to give the template. All that the request says passes through `guard`."""
        if tools and not self.format:
            raise InvalidRequestError(
                "The chat template writes tool calls in an unknown format. Known are those of Hermes and Qwen, "
                "Llama 3, and Mistral; see --chat-template."
            )
        messages = guard([_for_template(f"messages[{index}]", message) for index, message in enumerate(messages)])
        tools = guard(tools)
        if self.native or not (tools or any("tool_calls" in message for message in messages)):
            return messages, tools or None
        return _spelled_out(messages, tools), None


def find_dialect(render: Callable[[Objects, Objects], str]) -> Dialect:
    """From what the template makes of a call."""
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "probe", "description": "-", "parameters": parameters}}]
    call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}
    question: Objects = [{"role": "user", "content": "?"}]
    for messages in ([*question, {"role": "assistant", "content": "", "tool_calls": [call]}], question):
        try:
            text = render(messages, tools)
        except Exception:  # a template may raise anything about messages that it dislikes
            continue
        if "probe" in text:
            return Dialect(next((each for each in FORMATS if re.search(each.sign, text)), None), native=True)
    return Dialect(HERMES, native=False)


def _for_template(where: str, message: dict[str, Any]) -> dict[str, Any]:
    """Templates take arguments as an object, and some take a tool_calls of None for a call."""
    message = dict(message)
    if message.get("reasoning"):
        message.setdefault("reasoning_content", message["reasoning"])
    if not isinstance(calls := message.pop("tool_calls", None), list | tuple | None):
        raise InvalidRequestError(f"{where}.tool_calls must be a list, not {brief(calls)}.")
    if calls:
        message["tool_calls"] = [_call(f"{where}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    return message


def _call(where: str, call: Any) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise InvalidRequestError(f"{where} must be an object with a function, not {brief(call)}.")
    name = checked_text(f"{where}.function.name", function.get("name"))
    given = function.get("arguments")
    arguments = checked_object(f"{where}.function.arguments", {} if given in (None, "") else given)
    return {**call, "function": {"name": name, "arguments": arguments}}


def _spelled_out(messages: Objects, tools: Objects) -> Objects:
    """In Hermes's format, with the plain roles alone. Results in a row are one turn, as some templates demand."""
    spelled: Objects = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = spelled.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            content = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
            spelled.append({"role": "user", "content": content})
        else:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls", ())]
            spelled.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if tools:
        own = spelled.pop(0)["content"] + "\n\n" if spelled[0]["role"] == "system" else ""
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        spelled.insert(0, {"role": "system", "content": own + INSTRUCTIONS.format(tools=listed)})
    return spelled


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
