"""Makes sure that every message reaches the prompt. Many templates skip what they do not expect, with no error."""

import logging
import re
from collections.abc import Callable, Iterator

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.text.chat.probe import JsonObjects

logger = logging.getLogger(__name__)

_SYSTEM_ROLES = ("system", "developer")
# Each message's content is replaced by a label. It is made of digits, which filters for case or JSON do not change.
_LABEL = "73910{}01937"
_LABEL_PATTERN = re.compile(r"73910(\d{9})01937")


class MessageKeeper:
    """Serves one chat template. Any thread may use it."""

    def __init__(self) -> None:
        self._has_warned = False

    def arrange(self, messages: JsonObjects, render: Callable[[JsonObjects], str]) -> JsonObjects:
        """Return the messages, rearranged if the template needs that to write all of them, or else raise an error.

        `render` returns "" for messages that the template refuses.
        """
        acceptable: JsonObjects | None = None  # loses only text that accompanies tool calls
        first_dropped: JsonObjects = []
        for candidate in _arrangements(messages):
            if (dropped := _dropped(candidate, render)) == []:
                return candidate
            if dropped and all("tool_calls" in message for message in dropped):
                split = _with_text_before_tool_calls(candidate)
                if _dropped(split, render) == []:
                    return split
                acceptable = acceptable or candidate
            first_dropped = first_dropped or [each for each in dropped or () if "tool_calls" not in each]
        if acceptable:
            if not self._has_warned:
                logger.warning(
                    "The chat template has no place for the text of a message with tool calls, and omits it."
                )
            self._has_warned = True
            return acceptable
        if first_dropped:
            raise InvalidRequestError(
                f"The chat template would leave out a message with the role {first_dropped[0]['role']!r}, so the model "
                "would never see it. Give it a role that the template knows, or see --chat-template."
            )
        return messages  # The template refuses them, and rendering them will report its reason.


def _dropped(messages: JsonObjects, render: Callable[[JsonObjects], str]) -> JsonObjects | None:
    """The messages whose content the template omits, or None if it refuses the conversation."""
    indices = [index for index, message in enumerate(messages) if message["content"]]
    labelled = list(messages)
    for index in indices:
        labelled[index] = messages[index] | {"content": _LABEL.format(f"{index:09}")}
    if not (text := render(labelled)):
        return None
    written = set(map(int, _LABEL_PATTERN.findall(text)))
    return [messages[index] for index in indices if index not in written]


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


def _with_text_before_tool_calls(messages: JsonObjects) -> JsonObjects:
    """Give the text of each message with tool calls a message of its own."""
    rewritten: JsonObjects = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            rewritten.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        rewritten.append(message)
    return rewritten
