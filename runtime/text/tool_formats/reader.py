"""Lets a parser read text that is still being generated as if all of it were there.

A parser is a generator. It calls the reader's methods with `yield from`, and they suspend it whenever their answer
depends on text that has not come yet. So the result cannot depend on how the text is split into pieces.
"""

import functools
import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]

# Such as <tool_call>, [ARGS] or Gemma's quotation mark. It may be one token.
MARKER = re.compile(r'</?[\w|\uff5c\u2581]+>|\[[A-Z_]+\]|<\|"\|>')
_LEXEME = re.compile(rf'{MARKER.pattern}|<\w+=|"[^"]*"|[:,] |[\w.-]+|.', re.DOTALL)
_SPACE = re.compile(r"\s*")


class NotAToolCallError(Exception):
    """The text began like a tool call, but is not a valid one."""


class OutputEndedError(NotAToolCallError):
    """The output ended in the middle of a tool call."""


@functools.lru_cache(1024)
def split_lexemes(text: str) -> tuple[str, ...]:
    """Split a format's fixed text into markers, JSON strings, words and single characters."""
    return tuple(_LEXEME.findall(text))


def partial_marker_start(text: str, marker: str, start: int = 0) -> int:
    """The position from which the end of `text` may be the beginning of `marker`, or else the text's length."""
    positions = range(max(len(text) - len(marker) + 1, start), len(text))
    return next((position for position in positions if marker.startswith(text[position:])), len(text))


class TextReader:
    def __init__(self, text: str = "") -> None:
        self.text, self.position = text, 0
        self.ended = False  # No more text will come.
        self.cut_off = False  # The model did not end the output itself; max_tokens or a stop string did.

    def advance(self, count: int) -> str:
        self.position += count
        return self.text[self.position - count : self.position]

    def wait_for(self, count: int) -> Parse[None]:
        """Wait until there are `count` unread characters."""
        while len(self.text) - self.position < count:
            if self.ended:
                raise OutputEndedError
            yield

    def peek(self, literal: str) -> Parse[bool]:
        """Whether `literal` comes next."""
        while self.ends_inside(literal) and not self.ended:
            yield
        return self.text.startswith(literal, self.position)

    def ends_inside(self, literal: str) -> bool:
        """Whether the unread text is the beginning of `literal`, and not all of it."""
        return len(self.text) - self.position < len(literal) and literal.startswith(self.text[self.position :])

    def accept(self, literal: str) -> Parse[bool]:
        """Read `literal` if it comes next."""
        if found := (yield from self.peek(literal)):
            self.position += len(literal)
        return found

    def take(self, characters: re.Pattern[str]) -> Parse[str]:
        """Read the longest run of a class of characters, which is given as a pattern such as `[a-z]*`."""
        start = self.position
        while True:
            if run := characters.match(self.text, self.position):
                self.position = run.end()
            if self.position < len(self.text) or self.ended:
                return self.text[start : self.position]
            yield

    def take_before(self, marker: str) -> Parse[str]:
        """Read some text that is certainly not part of `marker`. Return "" at the marker, or if none is left."""
        while True:
            found = self.text.find(marker, self.position)
            end = found if found >= 0 else partial_marker_start(self.text, marker, self.position)
            if end > self.position or found >= 0 or self.ended:
                return self.advance(end - self.position)
            yield

    def skip_space(self) -> Parse[None]:
        yield from self.take(_SPACE)

    def at_end(self) -> Parse[bool]:
        """Skip white space, and return whether the output ends there."""
        yield from self.skip_space()
        return self.position == len(self.text)

    def expect(self, fixed_text: str, or_end: bool = False) -> Parse[None]:
        """Read a format's fixed text, however it is spaced.

        Models often stop just short of a closing marker. `or_end` allows that, unless the output was cut off.
        """
        for lexeme in filter(None, map(str.strip, split_lexemes(fixed_text))):
            if (yield from self.at_end()) and or_end and not self.cut_off:
                return
            if not (yield from self.accept(lexeme)):
                raise OutputEndedError if self.ends_inside(lexeme) else NotAToolCallError
