"""Turns a pooling model's inputs into token ids, as transformers' tokenizers do for sentence-transformers.

Texts are tokenized bare, then truncated, and only then get their special tokens. So truncating never drops those, and
a query is tokenized once for all its documents.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import checked_text
from vattn.runtime.text.tokenizer import CHUNK_CHARACTERS, LONG_TOKEN_CHARACTERS, Tokenizer


class Part(NamedTuple):
    """A special token, or the place of one of the texts."""

    text: int | None  # which of the texts
    token_id: int  # if it is no text
    token_type: int


BARE = (Part(0, 0, 0),)


class InputTokenizer:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens

    def encode(self, text: str, side: str) -> tuple[list[int], bool]:
        """A text's own tokens, and whether those are all. Of a huge text, only the end that `side` keeps is read."""
        checked_text("The input", text)
        size = self._max_tokens * LONG_TOKEN_CHARACTERS + CHUNK_CHARACTERS
        while size < len(text):
            token_ids = self._tokenizer.encode(text[:size] if side == "right" else text[-size:], False)
            if len(token_ids) > 2 * self._max_tokens + 64:  # The cut may have changed the tokens that are near it.
                return token_ids, False
            size *= 4
        return self._tokenizer.encode(text, False), True

    @functools.cached_property
    def single(self) -> Sequence[Part]:
        return self._layout("a")

    @functools.cached_property
    def pair(self) -> Sequence[Part]:
        return self._layout("a", "a")

    def _layout(self, *texts: str) -> list[Part]:
        """Where the tokenizer puts its special tokens around that many texts."""
        sample, parts = self._tokenizer.backend.encode(*texts), list[Part]()
        for text, token_id, token_type in zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True):
            if text is None or not parts or parts[-1].text != text:
                parts.append(Part(text, token_id, token_type if self._tokenizer.gives_token_types else 0))
        return parts


def count_special_tokens(layout: Sequence[Part]) -> int:
    return sum(part.text is None for part in layout)


def truncate(texts: Sequence[list[int]], layout: Sequence[Part], length: int, side: str) -> list[list[int]]:
    """Cut one text or two, so that they have at most `length` tokens with the special ones. The longer is cut first."""
    room = length - count_special_tokens(layout)
    if room < len(texts):
        raise InvalidRequestError(
            f"truncate_prompt_tokens is {length}, which leaves no room for text beside the model's special tokens."
        )
    kept = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        kept = [room - shorter, shorter] if len(texts[0]) > len(texts[1]) else [shorter, room - shorter]
    return [
        each[:count] if side == "right" else each[max(len(each) - count, 0) :]
        for each, count in zip(texts, kept, strict=True)
    ]


def assemble(texts: Sequence[list[int]], layout: Sequence[Part]) -> tuple[list[int], list[slice]]:
    """The prompt's token ids, and the runs of them whose token type is 1."""
    token_ids, second_type = list[int](), []
    for part in layout:
        start = len(token_ids)
        token_ids += [part.token_id] if part.text is None else texts[part.text]
        if part.token_type:
            second_type.append(slice(start, len(token_ids)))
    return token_ids, second_type
