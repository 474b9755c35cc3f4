"""A completion's `text_offset`: for each token, the index in the choice's text of the character where it begins.

Adding up the lengths of the tokens' names would be wrong. Several tokens can share one character, a special token may
not be in the text at all, and SentencePiece drops the space that its first word begins with.
"""

import codecs
from collections.abc import Sequence

from vattn.runtime.api.openai.token_bytes import token_bytes
from vattn.runtime.text.tokenizer import Tokenizer


class OutputOffsets:
    """Follows text that is decoded from tokens. It begins at index `start`, after the tokens `earlier_ids`."""

    def __init__(
        self, tokenizer: Tokenizer | None, earlier_ids: Sequence[int], skip_special_tokens: bool, start: int = 0
    ) -> None:
        self._tokenizer, self._length = tokenizer, start
        self._skipped = tokenizer.special_ids if tokenizer and skip_special_tokens else frozenset()
        self._is_first = self._skipped.issuperset(earlier_ids)  # A decoder may drop the first token's leading space.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_ids: Sequence[int]) -> list[int]:
        return [self._advance(token) for token in token_ids]

    def _advance(self, token: int) -> int:
        if not self._tokenizer or token in self._skipped:
            return self._length
        text = self._tokenizer.decode([token]) if self._is_first else self._tokenizer.token_text(token)
        self._is_first = False
        if not (data := token_bytes(self._tokenizer, token, text)):
            return self._length
        self._length += len(self._utf8.decode(data[:1]))
        is_inside_character = bool(self._utf8.getstate()[0])
        offset = self._length if is_inside_character else self._length - 1
        self._length += len(self._utf8.decode(data[1:]))
        return offset


def prompt_offsets(
    tokenizer: Tokenizer | None, text: str | None, token_ids: list[int], add_special_tokens: bool
) -> list[int]:
    """The offsets in an echoed prompt, which is `text` as it was sent, or else the decoded tokens."""
    if tokenizer and text:
        (encoding,) = tokenizer.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        if encoding.ids == token_ids:
            return _starts_of(encoding.offsets, text)
    return OutputOffsets(tokenizer, (), skip_special_tokens=False).add(token_ids)


def _starts_of(spans: Sequence[tuple[int, int]], text: str) -> list[int]:
    starts, previous_end = [], 0
    for start, end in spans:
        # A token that the tokenizer adds has an empty span, and some tokenizers trim the spaces from a span.
        starts.append(previous_end if end == 0 or text[previous_end:start].isspace() else start)
        previous_end = max(previous_end, end)
    return starts
