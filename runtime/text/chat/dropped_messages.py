"""Makes sure that every message reaches the prompt. Many templates skip what they do not expect, with no error."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

from vattn.runtime.text.chat.probe import JsonObjects

logger = logging.getLogger(__name__)

_SYSTEM_ROLES = ("system", "developer")
_TURN_ROLES = ("user", "assistant")
# Each message's content is replaced by a label. It is made of digits, which filters for case or JSON do not change.
_LABEL = "73910{}01937"
_LABEL_PATTERN = re.compile(r"73910(\d{9})01937")


class MessageKeeper:
    """Serves one chat template. Any thread may use it."""

    def __init__(self) -> None:
        self._warnings: set[str] = set()

    def arrange(self, messages: JsonObjects, render: Callable[[JsonObjects], str]) -> JsonObjects:
        """Return the messages, rearranged if the template needs that to write all of them.

        What it omits in every arrangement is logged and not refused, since some templates mean to, such as one that
        shows only the last turn. `render` returns "" for messages that the template refuses.
        """
        accepted = []
        for candidates in (_arrangements(messages), map(_with_alternating_roles, _arrangements(messages))):
            for candidate in candidates:
                if (dropped := _dropped(candidate, render)) == []:
                    return candidate
                if dropped:
                    accepted.append((candidate, dropped))
            if accepted:
                break
        else:
            return messages  # The template refuses them, and rendering them will report its reason.
        messages, dropped = min(accepted, key=lambda each: len(each[1]))
        for repair in (_with_text_before_tool_calls, _with_other_roles_as_user):
            if (repaired := repair(messages, dropped)) != messages:
                still_dropped = _dropped(repaired, render)
                if still_dropped is not None and len(still_dropped) < len(dropped):
                    messages, dropped = repaired, still_dropped
        for index in dropped:
            self._warn_of(messages[index])
        return messages

    def _warn_of(self, message: dict[str, Any]) -> None:
        """Warn once for each kind of message. Clients choose the roles, so the unusual ones count as one kind."""
        if "tool_calls" in message:
            kind = "the text of a message with tool calls"
        elif message["role"] in (*_SYSTEM_ROLES, *_TURN_ROLES, "tool"):
            kind = f"a message with the role {message['role']}"
        else:
            kind = "a message with an unknown role"
        if kind not in self._warnings:
            self._warnings.add(kind)
            logger.warning("The chat template has no place for %s, and omits it. See --chat-template.", kind)


def _dropped(messages: JsonObjects, render: Callable[[JsonObjects], str]) -> list[int] | None:
    """The indices of the messages whose content the template omits, or None if it refuses the conversation."""
    indices = [index for index, message in enumerate(messages) if message["content"]]
    labelled = list(messages)
    for index in indices:
        labelled[index] = messages[index] | {"content": _LABEL.format(f"{index:09}")}
    if not (text := render(labelled)):
        return None
    written = set(map(int, _LABEL_PATTERN.findall(text)))
    return [index for index in indices if index not in written]


def _arrangements(messages: JsonObjects) -> Iterator[JsonObjects]:
    """The messages as they are; then with one system message, at the start; then with its text in a user message."""
    yield messages
    others = [message for message in messages if message["role"] not in _SYSTEM_ROLES]
    if len(others) == len(messages):
        return
    system = "\n\n".join(message["content"] for message in messages if message["role"] in _SYSTEM_ROLES)
    if any(message["role"] in _SYSTEM_ROLES for message in messages[1:]):
        yield [{"role": "system", "content": system}, *others]
    if others and others[0]["role"] == "user":
        yield [others[0] | {"content": f"{system}\n\n{others[0]['content']}"}, *others[1:]]


def _with_text_before_tool_calls(messages: JsonObjects, dropped: list[int]) -> JsonObjects:
    """Give the dropped text of each message with tool calls a message of its own."""
    rewritten: JsonObjects = []
    indices = set(dropped)
    for index, message in enumerate(messages):
        if index in indices and "tool_calls" in message:
            rewritten.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        rewritten.append(message)
    return rewritten


def _with_other_roles_as_user(messages: JsonObjects, dropped: list[int]) -> JsonObjects:
    """Turn each dropped message that is not the user's or the assistant's into a user message that names its role."""
    if not (indices := {index for index in dropped if messages[index]["role"] not in _TURN_ROLES}):
        return messages
    converted = [
        {"role": "user", "content": f"{message['role']}: {message['content']}"} if index in indices else message
        for index, message in enumerate(messages)
    ]
    return _with_alternating_roles(converted)


def _with_alternating_roles(messages: JsonObjects) -> JsonObjects:
    """Join consecutive messages of the user's, or of the assistant's. Gemma's and Mistral's templates demand that."""
    rewritten: JsonObjects = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role in _TURN_ROLES and not any("tool_calls" in each for each in run[:-1]):
            run = [run[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in run)))}]
        rewritten += run
    return rewritten
