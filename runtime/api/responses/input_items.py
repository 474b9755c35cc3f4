"""Turns a request's instructions and input items into a chat's messages."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vattn.runtime.api.calls.content import Content, Piece, content_of, image_part
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.tool_results import note_in_place_of
from vattn.runtime.api.responses.tools import CUSTOM_ARGUMENT, function_name, objects_in
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief, checked_text

ROLES = ("user", "assistant", "system", "developer")
TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


def as_items(input: object) -> object:
    """A text stands for one message of the user's."""
    return [{"role": "user", "content": input}] if isinstance(input, str) else [] if input is None else input


def read_messages(
    instructions: object, previous_items: object, input: object, *, takes_images: bool = False
) -> list[Json]:
    """`previous_items` are those of the stored conversation that the request continues."""
    reader = _Reader(takes_images)
    if instructions:
        reader.messages.append({"role": "system", "content": checked_text("instructions", instructions)})
    for name, items in (("previous_items", previous_items), ("input", input)):
        for where, item in objects_in(name, as_items(items), "text or a list of items"):
            reader.read(where, item)
    reader.end_reply()
    if not reader.messages:
        raise InvalidRequestError("input is required, as text or as a list of at least one item.")
    return reader.messages


@dataclass
class _Reply:
    """The items that one reply was split into. A chat template needs them as one message."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)


class _Reader:
    def __init__(self, takes_images: bool) -> None:
        self._takes_images = takes_images
        self.messages: list[Json] = []
        self._reply = _Reply()
        self._call_ids: set[str] = set()
        self._cut_off: dict[str, Json] = {}  # Tool calls by id. One joins the conversation only if it is answered.

    def read(self, where: str, item: Json) -> None:
        match item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message"):
            case "message":
                self._read_message(where, item)
            case "reasoning":  # Another server's item may have only a summary, or only encrypted content.
                name = "content" if item.get("content") else "summary"
                if text := _text(f"{where}.{name}", item.get(name) or ""):
                    self._continued_reply().reasoning.append(text)
            case "function_call":
                self._read_tool_call(where, item, checked_text(f"{where}.arguments", item.get("arguments")))
            case "custom_tool_call":
                self._read_tool_call(where, item, {CUSTOM_ARGUMENT: checked_text(f"{where}.input", item.get("input"))})
            case "function_call_output" | "custom_tool_call_output":
                self._read_result(where, item)
            case "item_reference":
                raise InvalidRequestError(
                    f"{where} is an item_reference, which is not supported. Send the item itself, as clients do when "
                    "store is false, or use previous_response_id."
                )
            case kind:
                raise InvalidRequestError(f"{where} has the type {brief(kind)}, which is not supported.")

    def end_reply(self) -> None:
        reply, self._reply = self._reply, _Reply()
        if reply.reasoning or reply.texts or reply.tool_calls:
            message: Json = {"role": "assistant", "content": "\n".join(reply.texts), "tool_calls": reply.tool_calls}
            self.messages.append(message | ({"reasoning": "\n".join(reply.reasoning)} if reply.reasoning else {}))

    def _continued_reply(self) -> _Reply:
        """The reply that more text belongs to. It never begins a new one between tool calls and their results."""
        if self._reply.texts and not self._reply.tool_calls:
            self.end_reply()
        return self._reply

    def _read_message(self, where: str, item: Json) -> None:
        if (role := item.get("role")) not in ROLES:
            raise InvalidRequestError(f"{where}.role must be one of {', '.join(ROLES)}, not {brief(role)}.")
        if role == "assistant":
            self._continued_reply().texts.append(_text(f"{where}.content", item.get("content")))
        else:
            self.end_reply()
            self.messages.append({"role": role, "content": _content(f"{where}.content", item.get("content"), _piece)})

    def _read_tool_call(self, where: str, item: Json, arguments: str | Json) -> None:
        call_id = checked_text(f"{where}.call_id", item.get("call_id"))
        function = {"name": function_name(where, item), "arguments": arguments}
        tool_call = {"id": call_id, "type": "function", "function": function}
        self._call_ids.add(call_id)
        if item.get("status") == "incomplete":
            self._cut_off[call_id] = tool_call
        else:
            self._reply.tool_calls.append(tool_call)

    def _read_result(self, where: str, item: Json) -> None:
        if (call_id := checked_text(f"{where}.call_id", item.get("call_id"))) not in self._call_ids:
            raise InvalidRequestError(
                f"{where} answers the call_id {brief(call_id)}, but no tool call before it has that id. Send the tool "
                "call too, or name its response in previous_response_id."
            )
        if tool_call := self._cut_off.pop(call_id, None):
            self._reply.tool_calls.append(tool_call)
        self.end_reply()
        content = _content(f"{where}.output", item.get("output"), self._result_piece)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _result_piece(self, where: str, part: Json) -> Piece:
        match part.get("type"):
            case "input_image" if not (self._takes_images and part.get("image_url")):
                return note_in_place_of("image")
            case "input_file":
                return note_in_place_of("file")
            case "input_audio":
                return note_in_place_of("audio")
        return _piece(where, part)


def _part_text(where: str, part: Json) -> str:
    if (kind := part.get("type")) not in (*TEXT_PARTS, "refusal"):
        raise InvalidRequestError(
            f"{where} has the type {brief(kind)}; only text is supported, and input_image from a user."
        )
    name = "refusal" if kind == "refusal" else "text"
    return checked_text(f"{where}.{name}", part.get(name))


def _piece(where: str, part: Json) -> Piece:
    if part.get("type") != "input_image":
        return _part_text(where, part)
    if part.get("file_id"):
        raise InvalidRequestError(f"{where}.file_id is not supported. Send the image in image_url, as a data: URL.")
    return image_part(checked_text(f"{where}.image_url", part.get("image_url")))


def _content(where: str, content: object, piece_of: Callable[[str, Json], Piece]) -> Content:
    if isinstance(content, str):
        return checked_text(where, content)
    return content_of(piece_of(*each) for each in objects_in(where, content, "text or a list of parts"))


def _text(where: str, content: object) -> str:
    return str(_content(where, content, _part_text))
