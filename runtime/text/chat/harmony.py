"""Harmony, the format of gpt-oss. A reply is a series of messages, each with a header that says what it is for:

    <|channel|>analysis<|message|>The reasoning.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Rome"}<|call|>

The answer's channel is `final`. A message on `commentary` with no recipient is a remark to the user before a tool call.
The model's own chat template writes the prompt, so no other library or vocabulary is needed.
"""

import re
from typing import Any, Literal

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief
from vattn.runtime.text.chat.probe import JsonObjects
from vattn.runtime.text.tool_formats.harmony import HARMONY
from vattn.runtime.text.tool_formats.json_values import to_json
from vattn.runtime.text.tool_formats.reader import partial_marker_start

EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # transformers may copy one to the others
_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>")  # the last two begin the next message
_MESSAGE_END = re.compile("|".join(map(re.escape, _MESSAGE_ENDS)))
_HEADER_WORDS = re.compile(r"(\s|<\|\w+\|>|assistant|analysis|commentary|final|json|to=[\w.-]*)*")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")

Kind = Literal["reasoning", "answer", "call"]


class HarmonyParser:
    """Takes the place of `ReasoningParser`. It passes a tool call on in the answer, as `HARMONY` writes one."""

    def __init__(self, prefilled: str | None) -> None:
        """`prefilled` is the reasoning so far if the prompt has opened it, and else None."""
        self._kind: Kind | None = None if prefilled is None else "reasoning"  # None in a header
        self._held = ""
        self._written: set[Kind] = set()
        self._separator = ""  # goes before the message's first text, if an earlier message was of its kind
        self.found_end = False

    @property
    def in_reasoning(self) -> bool:
        return self._kind == "reasoning"

    @property
    def in_answer(self) -> bool:
        return self._kind in ("answer", "call") and not self._held

    def feed(self, text: str, ended: bool = False) -> tuple[str, str]:
        """Return the reasoning and the answer that have become certain."""
        reasoning = answer = ""
        self._held += text
        while self._held:
            if not self._kind:
                answer += self._read_header(ended)
            if not (kind := self._kind):
                break
            if body := self._read_body(ended):
                body, self._separator = self._separator + body, ""
                self._written.add(kind)
            reasoning, answer = (reasoning + body, answer) if kind == "reasoning" else (reasoning, answer + body)
            if self._kind:
                break
        return reasoning, answer

    def _read_header(self, ended: bool) -> str:
        """Begin the next message if its header is complete. Return the start of a tool call, if it is one."""
        text = self._held.lstrip()
        if any(start.startswith(text) for start in _HEADER_STARTS) and (not ended or text[:1] != "t"):
            return ""
        if not text.startswith(_HEADER_STARTS) or "to=".startswith(text):
            header, body = "", self._held  # The model has left the header out.
        elif "<|message|>" in text:
            header, _, body = text.partition("<|message|>")
        else:
            # It may also have left out only <|message|>. A single last word is taken for a header that was cut off.
            if not (ended and (words := _HEADER_WORDS.match(text)) and len(text[words.end() :].split()) > 1):
                return ""
            header, body = words[0], text[words.end() :]
        recipient = _RECIPIENT.search(header)
        kind: Kind = "call" if recipient else "reasoning" if "<|channel|>analysis" in header else "answer"
        self._kind, self._held = kind, body
        self._separator = "\n\n" if kind in self._written and not recipient else ""
        return HARMONY.call_start + recipient[1] + HARMONY.after_name if recipient else ""

    def _read_body(self, ended: bool) -> str:
        text = self._held
        if found := _MESSAGE_END.search(text):
            self.found_end |= self.in_reasoning
            self._kind, self._held = None, text[found.start() if found[0] in _HEADER_STARTS else found.end() :]
            return text[: found.start()]
        end = len(text) if ended else min(partial_marker_start(text, marker) for marker in _MESSAGE_ENDS)
        self._held = text[end:]
        return text[:end]


def with_harmony_effort(variables: dict[str, Any]) -> dict[str, Any]:
    """The model knows three levels of effort, and cannot go without reasoning."""
    effort = variables.get("reasoning_effort") or ("low" if variables.get("enable_thinking") is False else "medium")
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise InvalidRequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {brief(effort)}.")
    return variables | {"reasoning_effort": EFFORTS[effort]}


def with_thinking(messages: JsonObjects) -> JsonObjects:
    """The model needs the reasoning of its tool calls back until it has answered. The template calls that `thinking`.

    It refuses a tool call that has content too, which it would also write as reasoning. So the two are joined.
    """
    answers = [
        n for n, message in enumerate(messages) if message["role"] == "assistant" and "tool_calls" not in message
    ]
    rewritten = [{key: value for key, value in each.items() if key not in _REASONING_KEYS} for each in messages]
    for index in range(max(answers, default=-1) + 1, len(messages)):
        thinking = next(filter(None, map(messages[index].get, _REASONING_KEYS)), None)
        if thinking and "tool_calls" in messages[index]:
            text = "\n\n".join(filter(None, [str(thinking), messages[index]["content"]]))
            rewritten[index] |= {"thinking": text, "content": ""}
    return rewritten


def with_renderable_tools(tools: JsonObjects) -> JsonObjects:
    """The template fails on a tool that has no description, and on some defaults that are not strings."""
    rewritten = []
    for tool in tools:
        function = tool["function"] | {"description": tool["function"].get("description") or ""}
        if isinstance(properties := (function.get("parameters") or {}).get("properties"), dict):
            properties = {name: _with_default_as_text(schema) for name, schema in properties.items()}
            function["parameters"] = function["parameters"] | {"properties": properties}
        rewritten.append(tool | {"function": function})
    return rewritten


def _with_default_as_text(schema: object) -> object:
    """Beside `enum` or `oneOf`, the template joins the default to its text as it is. It writes any other as JSON."""
    if not isinstance(schema, dict) or isinstance(default := schema.get("default", ""), str):
        return schema
    return schema | {"default": to_json(default)} if schema.get("enum") or schema.get("oneOf") else schema
