"""Checks Anthropic's messages and tools, and converts them to OpenAI's form, which chat templates take."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vattn.runtime.api.calls.content import Piece, content_of, image_part
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.tool_results import note_in_place_of
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief, checked_text

BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
RESULT_BLOCK_TYPES = ("text", "image", "document", "tool_reference")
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


class _Message(NamedTuple):
    role: str
    turn_role: str  # The role of the turn that it is part of.
    blocks: Iterator[_Part]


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


def _joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))


def chat_messages(system: object, messages: object, takes_images: bool = False) -> list[Json]:
    """As in Anthropic's API, consecutive messages of one role are one turn.

    A system message in the middle of the conversation counts as part of the user's turn. Many templates take system
    text only at the start. Agents add such a message with every turn, so moving it there would defeat the prefix cache.
    """
    if not _checked("messages", messages, list):
        raise InvalidRequestError("messages must be a list of at least one message.")
    instructions = [] if system is None else [block.text("text") for block in _blocks("system", system, ("text",))]
    converted: list[Json] = []
    # Blocks are read one at a time. Holding an object for each would make the garbage collector stop every thread.
    for turn_role, turn in itertools.groupby(_messages(messages), lambda message: message.turn_role):
        if turn_role == "system":
            instructions += (block.text("text") for message in turn for block in message.blocks)
        elif turn_role == "assistant":
            converted.append(_assistant_message(turn))
        else:
            converted += _user_turn(turn, takes_images)
    system_text = _joined([BILLING_LINE.sub("", text) for text in instructions])
    return [{"role": "system", "content": system_text}, *converted] if system_text else converted


def _messages(messages: object) -> Iterator[_Message]:
    has_begun = False
    for message in _parts("messages", messages):
        role = message.fields.get("role")
        if not isinstance(role, str) or role not in BLOCK_TYPES:
            raise InvalidRequestError(f"{message.where}.role must be user, assistant or system, not {brief(role)}.")
        if role == "system" and message.fields.get("content") is None and message.fields.get("output_config"):
            continue  # It only changes the effort.
        has_begun |= role != "system"
        blocks = _blocks(f"{message.where}.content", message.fields.get("content"), BLOCK_TYPES[role])
        yield _Message(role, "user" if role == "system" and has_begun else role, blocks)


def _assistant_message(turn: Iterable[_Message]) -> Json:
    texts, thoughts, tool_calls = [], [], []
    for block in (block for each in turn for block in each.blocks):
        match block.fields["type"]:
            case "text":
                texts.append(block.text("text"))
            case "thinking":
                thoughts.append(block.text("thinking"))
            case "tool_use":
                tool_calls.append(_tool_call(block))
    message: Json = {"role": "assistant", "content": _joined(texts)}
    if reasoning := _joined(thoughts):
        message["reasoning"] = reasoning
    if tool_calls:
        message["tool_calls"] = tool_calls
    return message


def _tool_call(block: _Part) -> Json:
    function = {"name": block.text("name"), "arguments": block.object("input")}
    return {"id": block.text("id"), "type": "function", "function": function}


def _user_turn(turn: Iterable[_Message], takes_images: bool) -> list[Json]:
    """One message for each tool result, and then one for the user's text and images."""
    results, pieces, has_user_content = [], list[Piece](), False
    for message in turn:
        for block in message.blocks:
            if block.fields["type"] == "tool_result":
                results.append(_tool_result(block, takes_images))
            elif piece := _image(block) if block.fields["type"] == "image" else block.text("text"):
                pieces.append(piece)
                has_user_content |= message.role == "user"
    if results and not has_user_content:
        # To a template, a user message would start a new question, and it would drop the reasoning of the tool loop.
        results[-1]["content"] += pieces
    else:
        results.append({"role": "user", "content": pieces})
    return [message | {"content": content_of(message["content"])} for message in results]


def _image(block: _Part) -> Json:
    source = _Part(f"{block.where}.source", block.object("source"))
    match source.fields.get("type"):
        case "base64":
            return image_part(f"data:;base64,{source.text('data')}")
        case "url":
            return image_part(source.text("url"))
    raise InvalidRequestError(f"{source.where}.type must be base64 or url, not {brief(source.fields.get('type'))}.")


def _tool_result(block: _Part, takes_images: bool) -> Json:
    """Its content is still a list of pieces."""
    content = block.fields.get("content")
    blocks = () if content is None else _blocks(f"{block.where}.content", content, RESULT_BLOCK_TYPES)
    pieces = [piece for each in blocks if (piece := _result_piece(each, takes_images))]
    if block.switch("is_error") or block.fields.get("status") == "failed":
        first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
        pieces.insert(0, f"{FAILURE_PREFIX}{first}")
    return {"role": "tool", "tool_call_id": block.text("tool_use_id"), "content": pieces}


def _result_piece(block: _Part, takes_images: bool) -> Piece:
    match block.fields:
        case {"type": "image"}:
            return _image(block) if takes_images else note_in_place_of("image")
        case {"type": "document", "source": {"type": "text"}}:
            return _Part(f"{block.where}.source", block.object("source")).text("data")
        case {"type": "document"}:
            return note_in_place_of("file")
        case {"type": "tool_reference"}:  # The client's tool search has found it. The prompt lists deferred tools too.
            return f"You can call the tool {block.text('tool_name')}."
    return block.text("text")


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
