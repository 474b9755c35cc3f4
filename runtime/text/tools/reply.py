"""Takes a reply's text apart as it comes: reasoning, content and calls. How it is split changes nothing."""

import secrets
import string
from dataclasses import dataclass

from vattn.runtime.outputs import CompletionOutput, ToolCall
from vattn.runtime.text.tools.formats import Format
from vattn.runtime.tool_choice import ToolConfig

THINK, END_THINK = "<think>", "</think>"
ID_LENGTH = 9  # Mistral's templates take no other


@dataclass(frozen=True)
class Reply:
    """What a reply may hold."""

    offer: ToolConfig
    format: Format | None = None  # None if no tool may be called
    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the thought

    @property
    def markers(self) -> list[str]:
        """Those that must reach the parser, even if they are special tokens."""
        markers = [THINK, END_THINK] if self.may_think else []
        if self.format and not self.format.bare:
            markers += [self.format.opener, self.format.closer.strip(), "[CALL_ID]", "[ARGS]"]
        return markers


class ReplyParser:
    """For one choice. A call is given out whole, so that one which turns out broken can be content after all."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._held = reply, ""
        self._stage = self._thought if reply.is_thinking else self._opening if reply.may_think else self._content
        self._trim = reply.is_thinking  # drop the white space that comes next
        self._has_content = False
        self._searched = 0  # characters of a block among which it does not end
        self._calls = 0

    def split(self, output: CompletionOutput) -> None:
        """Share out the `text` of the choice's next piece."""
        self._held, output.text = self._held + output.text, ""
        while True:
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            if not self._stage(output, bool(output.finish_reason)):
                break
        if self._calls and output.finish_reason == "stop":
            output.finish_reason = "tool_calls"

    # Each stage takes what it can of the held text, and says whether there is more to do.

    def _opening(self, output: CompletionOutput, ended: bool) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held, self._stage, self._trim = text[len(THINK) :], self._thought, True
        elif ended or not THINK.startswith(text):
            self._stage = self._content
        return self._stage != self._opening

    def _thought(self, output: CompletionOutput, ended: bool) -> bool:
        thought, closed, rest = self._held.partition(END_THINK)
        if closed:
            output.reasoning += thought.rstrip()
            self._held, self._stage, self._trim = rest, self._content, True
        else:
            output.reasoning += self._take(len(thought.rstrip()) if ended else _certain(thought, END_THINK))
        return bool(closed)

    def _content(self, output: CompletionOutput, ended: bool) -> bool:
        held, format = self._held, self._reply.format
        if not format or (format.bare and self._has_content):
            start, certain = -1, len(held)
        elif format.bare:
            text = held.lstrip()
            start = 0 if text.startswith(("{", format.opener)) else -1
            certain = 0 if format.opener.startswith(text) else len(held)
        else:
            start, certain = held.find(format.opener), _certain(held, format.opener)
        if start < 0:
            self._write(output, len(held) if ended else certain)
            return False
        self._write(output, len(held[:start].rstrip()))
        self._stage, self._searched = self._block, 0
        return True

    def _block(self, output: CompletionOutput, ended: bool) -> bool:
        format, offer, text = self._reply.format, self._reply.offer, self._held.lstrip()
        assert format
        last = format.closer[-1:] or "}"
        if not ended and text.find(last, self._searched) < 0:
            self._searched = len(text)
            return False
        self._searched, block = len(text), format.read(text, ended)
        if block and all(name in offer.schemas for name, _ in block[0]):
            for name, arguments in block[0]:
                if offer.parallel or not self._calls:
                    output.tool_calls.append(ToolCall(_new_id(), name, arguments))
                    self._calls += 1
            self._held, self._trim = text[block[1] :], True
        elif block or ended:
            self._write(output, len(self._held) - len(text) + 1)  # so that the search goes on behind its start
        else:
            return False
        self._stage = self._content
        return True

    def _write(self, output: CompletionOutput, length: int) -> None:
        output.text += self._take(length)
        self._has_content |= length > 0

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken


def _certain(text: str, marker: str) -> int:
    """How much of `text` is neither the start of `marker`, nor white space that may come just before it."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return len(text[: next((at for at in starts if marker.startswith(text[at:])), len(text))].rstrip())


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
