"""Checks Anthropic's messages and tools, and converts them to OpenAI's form, which chat templates take."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief, checked_text

BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
KIND_NAMES: dict[type, str] = {dict: "a JSON object", list: "a list", bool: "true or false"}
# Claude Code begins its system prompt with this line. It changes with each request, so no prefix would ever be cached.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
FAILURE_PREFIX = "Error: "  # Chat templates have no other way to show that a tool has failed.


class _Part(NamedTuple):
    """A JSON object in the request, with its path for error messages."""

    where: str
    fields: Json

    def text(self, name: str) -> str:
        return checked_text(f"{self.where}.{name}", self.fields.get(name))

    def object(self, name: str) -> Json:
        value: Json = _checked(f"{self.where}.{name}", self.fields.get(name), dict)
        return value

    def switch(self, name: str) -> bool:
        return self.fields.get(name) is not None and _checked(f"{self.where}.{name}", self.fields[name], bool)


def _checked(where: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InvalidRequestError(f"{where} must be {KIND_NAMES[kind]}, not {brief(value)}.")
    return value


def _parts(where: str, values: object) -> Iterator[_Part]:
    for index, value in enumerate(_checked(where, values, list)):
        yield _Part(path := f"{where}[{index}]", _checked(path, value, dict))


def _blocks(where: str, content: object, types: tuple[str, ...]) -> Iterator[_Part]:
    """Content is a list of blocks, or a string that stands for one text block."""
    if isinstance(content, str):
        yield _Part(where, {"type": "text", "text": checked_text(where, content)})
        return
    if not isinstance(content, list):
        raise InvalidRequestError(f"{where} must be text or a list of blocks, not {brief(content)}.")
    for block in _parts(where, content):
        if (kind := block.fields.get("type")) not in types:
            raise InvalidRequestError(
                f"{block.where} has the type {brief(kind)}, which is not supported there. Use {' or '.join(types)}."
            )
        yield block


def _texts(where: str, content: object) -> list[str]:
    return [block.text("text") for block in _blocks(where, content, ("text",))]


def _joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))


def chat_messages(system: object, messages: object) -> list[Json]:
    """As in Anthropic's API, consecutive messages of one role are one turn.

    A system message in the middle of the conversation counts as part of the user's turn. Many templates take system
    text only at the start. Agents add such a message with every turn, so moving it there would defeat the prefix cache.
    """
    if not (given := [_with_role(message) for message in _parts("messages", messages)]):
        raise InvalidRequestError("messages must be a list of at least one message.")
    instructions = [] if system is None else _texts("system", system)
    start = next((index for index, (role, _) in enumerate(given) if role != "system"), len(given))
    instructions += (block.text("text") for _, blocks in given[:start] for block in blocks)
    system_text = _joined([BILLING_LINE.sub("", text) for text in instructions])
    converted = [{"role": "system", "content": system_text}] if system_text else []
    for is_assistant, turn in itertools.groupby(given[start:], lambda message: message[0] == "assistant"):
        blocks = [(role, block) for role, blocks in turn for block in blocks]
        converted += [_assistant_message([block for _, block in blocks])] if is_assistant else _user_turn(blocks)
    return converted


def _with_role(message: _Part) -> tuple[str, list[_Part]]:
    role = message.fields.get("role")
    if not isinstance(role, str) or role not in BLOCK_TYPES:
        raise InvalidRequestError(f"{message.where}.role must be user, assistant or system, not {brief(role)}.")
    return role, list(_blocks(f"{message.where}.content", message.fields.get("content"), BLOCK_TYPES[role]))


def _assistant_message(blocks: list[_Part]) -> Json:
    def of_type(kind: str) -> list[_Part]:
        return [block for block in blocks if block.fields["type"] == kind]

    message: Json = {"role": "assistant", "content": _joined([block.text("text") for block in of_type("text")])}
    if reasoning := _joined([block.text("thinking") for block in of_type("thinking")]):
        message["reasoning"] = reasoning
    if tool_calls := [_tool_call(block) for block in of_type("tool_use")]:
        message["tool_calls"] = tool_calls
    return message


def _tool_call(block: _Part) -> Json:
    function = {"name": block.text("name"), "arguments": block.object("input")}
    return {"id": block.text("id"), "type": "function", "function": function}


def _user_turn(blocks: list[tuple[str, _Part]]) -> list[Json]:
    """One message for each tool result, and then one for the user's text. Each block comes with its message's role."""
    results = [_tool_result(block) for _, block in blocks if block.fields["type"] == "tool_result"]
    texts = [(role, block.text("text")) for role, block in blocks if block.fields["type"] == "text"]
    text = _joined([text for _, text in texts])
    if results and not any(role == "user" and text for role, text in texts):
        # To a template, a user message would start a new question, and it would drop the reasoning of the tool loop.
        results[-1]["content"] = _joined([results[-1]["content"], text])
        return results
    return [*results, {"role": "user", "content": text}]


def _tool_result(block: _Part) -> Json:
    content = block.fields.get("content")
    text = "" if content is None else _joined(_texts(f"{block.where}.content", content))
    failed = block.switch("is_error") or block.fields.get("status") == "failed"
    return {"role": "tool", "tool_call_id": block.text("tool_use_id"), "content": FAILURE_PREFIX * failed + text}


def chat_tools(tools: object) -> list[Json]:
    return [] if tools is None else [_chat_tool(tool) for tool in _parts("tools", tools)]


def _chat_tool(tool: _Part) -> Json:
    if (kind := tool.fields.get("type")) not in (None, "custom"):
        raise InvalidRequestError(
            f"{tool.where} has the type {brief(kind)}. Server tools and Anthropic's built-in tools are not supported. "
            "Give each tool a name and an input_schema, and run it in the client."
        )
    function: Json = {"name": tool.text("name")}
    if tool.fields.get("description") is not None:
        function["description"] = tool.text("description")
    function["parameters"] = tool.object("input_schema")
    if tool.switch("strict"):
        function["strict"] = True
    return {"type": "function", "function": function}
