"""Writes a reply as one of Anthropic's messages: whole, or as the server-sent events that build it."""

import uuid
from collections.abc import Sequence

from vattn.runtime.api.calls.adapter import CallContext, ResponseWriter
from vattn.runtime.api.calls.events import (
    Event,
    Finish,
    Reasoning,
    Start,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from vattn.runtime.api.calls.json_parts import Json, JsonParts, json_array, json_object, to_json
from vattn.runtime.api.common.limits import check_label
from vattn.runtime.errors import RequestFailedError, UnavailableError

SIGNATURE = "unsigned"  # Nothing checks it, but clients do not send a thinking block back if its signature is empty.


class _Writer(ResponseWriter):
    """What both forms share: the envelope around the content, and why the reply ended."""

    def __init__(self, context: CallContext, max_tokens: int) -> None:
        check_label("X-Request-Id", context.request_id)
        message_id = f"msg_{context.request_id or uuid.uuid4().hex}"
        self._envelope: Json = {"id": message_id, "type": "message", "role": "assistant", "model": context.model_name}
        self._max_tokens, self._max_model_len = max_tokens, context.frontend.engine.max_model_len
        self._finish = Finish("abort", None)

    def _stop_fields(self, usage: Usage) -> Json:
        """Raises if the request failed or was aborted. No stop_reason says so, and the reply must not look complete."""
        match self._finish:
            case Finish("tool_calls"):
                reason = "tool_use"
            case Finish("stop", str()):
                reason = "stop_sequence"
            case Finish("stop"):
                reason = "end_turn"
            case Finish("length"):
                context_is_full = usage.prompt_tokens + usage.completion_tokens >= self._max_model_len
                has_tokens_left = usage.completion_tokens < self._max_tokens
                reason = "model_context_window_exceeded" if context_is_full and has_tokens_left else "max_tokens"
            case Finish("error", cause):
                raise RequestFailedError(str(cause))
            case _:
                raise UnavailableError("The server aborted the request before the reply was complete.")
        return {"stop_reason": reason, "stop_sequence": self._finish.stop_reason if reason == "stop_sequence" else None}


class MessageWriter(_Writer):
    def __init__(self, context: CallContext, max_tokens: int) -> None:
        super().__init__(context, max_tokens)
        self._blocks: list[JsonParts] = []

    def write(self, choice: int, events: Sequence[Event], usage: Usage) -> list[str]:
        arguments = {event.index: event.text for event in events if isinstance(event, ToolCallArguments)}
        for event in events:
            match event:
                case Reasoning():
                    self._add({"type": "thinking", "thinking": event.text, "signature": SIGNATURE})
                case Text():
                    self._add({"type": "text", "text": event.text})
                case ToolCallStart():  # Only complete tool calls come here, and their arguments are valid JSON.
                    self._add(_tool_use_block(event) | {"input": JsonParts([arguments[event.index]])})
                case Finish():
                    self._finish = event
        return []

    def end(self, usage: Usage) -> list[str]:
        content = {"content": json_array(self._blocks)}
        return json_object(self._envelope | content | self._stop_fields(usage) | {"usage": _usage_json(usage)})

    def _add(self, block: Json) -> None:
        self._blocks.append(json_object(block))


class StreamWriter(_Writer):
    """A content block is closed when the next one opens, or when the reply ends.

    The block of an incomplete tool call is closed only at the end, last one first. Anthropic's beta client deletes such
    a block from its list as it is closed, and would then look for the later blocks at the wrong indices.
    """

    def __init__(self, context: CallContext, max_tokens: int) -> None:
        super().__init__(context, max_tokens)
        self._parts: list[str] = []  # Written, and not yet returned.
        self._index = -1  # Of the newest block.
        self._open_type: str | None = None
        self._tool_call: ToolCallStart | None = None  # The one in the open block, until it is complete.
        self._has_arguments = False
        self._incomplete_indices: list[int] = []

    def write(self, choice: int, events: Sequence[Event], usage: Usage) -> list[str]:
        if self._tool_call:  # A group of events has its text first, also if that was written after this tool call.
            events = sorted(events, key=self._is_of_open_tool_call, reverse=True)
        for event in events:
            match event:
                case Text():
                    if self._open_type != "text":
                        self._open_block({"type": "text", "text": ""})
                    self._add_delta("text_delta", "text", event.text)
                case Reasoning():
                    if self._open_type != "thinking":
                        self._open_block({"type": "thinking", "thinking": "", "signature": ""})
                    self._add_delta("thinking_delta", "thinking", event.text)
                case ToolCallStart():
                    self._open_block(_tool_use_block(event))
                    self._tool_call, self._has_arguments = event, False
                case ToolCallArguments():
                    self._has_arguments = True
                    self._add_delta("input_json_delta", "partial_json", event.text)
                case ToolCallEnd():
                    self._tool_call = None
                    self._close_block()
                case Start():
                    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                    self._add_event("message_start", message=self._envelope | empty | {"usage": _usage_json(usage)})
                case Finish():
                    self._finish = event
        return self._take_parts()

    def end(self, usage: Usage) -> list[str]:
        stop_fields = self._stop_fields(usage)
        self._close_block()
        for index in reversed(self._incomplete_indices):
            self._add_event("content_block_stop", index=index, incomplete=True)
        self._add_event("message_delta", delta=stop_fields, usage=_usage_json(usage))
        self._add_event("message_stop")
        return self._take_parts()

    def _is_of_open_tool_call(self, event: Event) -> bool:
        assert self._tool_call
        if isinstance(event, ToolCallArguments):
            return event.index == self._tool_call.index
        return isinstance(event, ToolCallEnd) and event.id == self._tool_call.id

    def _open_block(self, block: Json) -> None:
        self._close_block()
        self._index, self._open_type = self._index + 1, block["type"]
        self._add_event("content_block_start", index=self._index, content_block=block)

    def _close_block(self) -> None:
        if self._tool_call:
            # It was cut off, or the model broke its format. A client that does not know `incomplete` still cannot
            # parse the arguments, which lack their last brace. It would take no arguments at all for an empty object.
            if not self._has_arguments:
                self._add_delta("input_json_delta", "partial_json", "{")
            self._incomplete_indices.append(self._index)
        elif self._open_type:
            if self._open_type == "thinking":
                self._add_delta("signature_delta", "signature", SIGNATURE)
            self._add_event("content_block_stop", index=self._index)
        self._open_type = self._tool_call = None

    def _add_delta(self, kind: str, field: str, text: str) -> None:
        """This runs for every token, so it builds no dict."""
        self._parts.append(
            f'event: content_block_delta\ndata: {{"type":"content_block_delta","index":{self._index},'
            f'"delta":{{"type":"{kind}","{field}":{to_json(text)}}}}}\n\n'
        )

    def _add_event(self, kind: str, **fields: object) -> None:
        self._parts.append(f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n")

    def _take_parts(self) -> list[str]:
        parts, self._parts = self._parts, []
        return parts


def _tool_use_block(tool_call: ToolCallStart) -> Json:
    return {"type": "tool_use", "id": f"toolu_{tool_call.id}", "name": tool_call.name, "input": {}}


def _usage_json(usage: Usage) -> Json:
    """A client adds the three counts of input up. Every prompt is cached at no cost, so none counts as creation."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
