"""How each family of models writes a call."""

import json
import re
from dataclasses import dataclass

from vattn.runtime.tool_choice import TOOL_NAME_PATTERN

Call = tuple[str, str]  # a name, and the arguments as JSON

_SPACE = re.compile(r"\s*")
_decode = json.JSONDecoder(parse_int=str, parse_constant=int).raw_decode  # takes any number, but no NaN


@dataclass(frozen=True)
class Format:
    """Calls come in blocks: `opener`, `before`, one or more calls with `separator` between, and `closer`."""

    sign: str  # a regex for what the chat template makes of a call of "probe"
    opener: str
    before: str = ""
    separator: str = ""  # none if a block has one call
    closer: str = ""
    arguments_key: str | None = "arguments"  # None if a call is name[ARGS]{...} rather than one object
    between_blocks: str = ""
    bare: bool = False  # the opener is optional, and a reply is one block or none

    def read(self, text: str, ended: bool) -> tuple[list[Call], int] | None:
        """The block that `text` starts with, and its length. None if it is broken or, unless `ended`, incomplete."""
        try:
            at = _past(text, len(self.opener) * text.startswith(self.opener), self.before)
            call, at = self._read_call(text, at)
            calls = [call]
            while self.separator and text.startswith(self.separator.strip(), _past(text, at)):
                call, at = self._read_call(text, _past(text, at, self.separator))
                calls.append(call)
            if ended and _past(text, at) == len(text):  # models do stop short of the closer
                return calls, len(text)
            return None if self.bare else (calls, _past(text, at, self.closer))
        except (ValueError, RecursionError):
            return None

    def _read_call(self, text: str, at: int) -> tuple[Call, int]:
        if self.arguments_key is None:
            if not (head := re.compile(rf"({TOOL_NAME_PATTERN})(\[CALL_ID\]\w+)?\[ARGS\]\s*").match(text, at)):
                raise ValueError("no name")
            at = _members(text, head.end())[1]
            return (head[1], text[head.end() : at]), at
        members, at = _members(text, at)
        name = json.loads(members.get("name", ""))
        arguments = members.get("arguments") or members.get("parameters", "{}")
        if not isinstance(name, str) or not arguments.startswith("{"):
            raise ValueError("not a call")
        return (name, arguments), at


def _past(text: str, at: int, expected: str = "") -> int:
    """The position after `expected` and the white space around it."""
    for part in (expected.strip(), ""):
        space = _SPACE.match(text, at)
        if not (space and text.startswith(part, space.end())):
            raise ValueError(f"no {part}")
        at = space.end() + len(part)
    return at


def _members(text: str, at: int) -> tuple[dict[str, str], int]:
    """The JSON object at `at`, and its end. Its values stay as the model wrote them."""
    value, end = _decode(text, at)
    if not isinstance(value, dict):
        raise ValueError("not an object")
    members = {}
    while value and text[at] != "}":
        key, at = _decode(text, _past(text, at + 1))
        start = _past(text, at, ":")
        at = _decode(text, start)[1]
        members[key], at = text[start:at], _past(text, at)
    return members, end


HERMES = Format(r'<tool_call>\s*\{\s*"name":\s*"probe"', "<tool_call>", "\n", "", "\n</tool_call>", between_blocks="\n")
MISTRAL = Format(r"\[TOOL_CALLS\]\s*\[\s*\{", "[TOOL_CALLS]", "[", ", ", "]")
MISTRAL_ARGS = Format(r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]", "[TOOL_CALLS]", arguments_key=None)
LLAMA = Format(
    r'\{"name": "probe", "parameters": \{"x"', "<|python_tag|>", separator="; ", arguments_key="parameters", bare=True
)
FORMATS = (HERMES, MISTRAL, MISTRAL_ARGS, LLAMA)
