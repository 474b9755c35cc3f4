"""Keeps what a conversation says from becoming control tokens. Only its template may write those.

Before the template runs, a mark goes inside each special token's spelling in the request's strings. So the spellings
that are whole afterwards are the template's. A text with marks is tokenized by a copy of the tokenizer that takes every
spelling for plain text, and knows the template's tokens by secret aliases. Any other text is tokenized as it stands.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vattn.runtime.errors import InvalidRequestError

SEARCH_CHARACTERS = 2**16  # at a time, since a search keeps every other thread waiting


def _secret() -> str:
    """Digits, which a template's filters for case and for JSON leave alone."""
    return f"{secrets.randbelow(10**16):016}"


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the sorted words, as a tree. A flat one would try each of a thousand in turn."""
    branches = {first: [word[1:] for word in group] for first, group in itertools.groupby(words, lambda w: w[:1])}
    ends = branches.pop("", None)
    pattern = "|".join(re.escape(first) + _any_of(rests) for first, rests in branches.items())
    return f"(?:{pattern}){'?' if ends else ''}" if pattern else ""


class Literals:
    """Any thread may use it."""

    def __init__(self, backend: Any, unknown_id: int | None) -> None:
        self._backend, self._unknown_id = backend, unknown_id
        self._special = {number: each for number, each in backend.get_added_tokens_decoder().items() if each.special}
        spellings = sorted(each.content for each in self._special.values())
        self._pattern = re.compile(_any_of(spellings) or "(?!)")
        self._longest = max(map(len, spellings), default=0)
        self._starts = {each[:length] for each in spellings for length in range(1, len(each))}
        self._normalizer = backend.normalizer if any(each.normalized for each in self._special.values()) else None
        self._mark, secret = _secret(), _secret()
        self._aliases = {each: f"\0{secret}{nth}\0" for nth, each in enumerate(spellings)}

    def marked(self, value: Any) -> Any:
        """A copy of JSON-like data, for the template."""
        if isinstance(value, str):
            return self._marked_text(value)
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(each) for key, each in value.items()}
        return [*map(self.marked, value)] if isinstance(value, list | tuple) else value

    def has_marks(self, text: str) -> bool:
        return self._mark in text

    def plain(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str) -> list[int]:
        """The token ids of what the template made of marked data."""
        backend, meant = self._aliased
        pieces: list[str] = []
        done = 0
        for found in self._search(text, overlapping=False):
            pieces += text[done : found.start()], self._aliases[found[0]]
            done = found.end()
        ids = backend.encode_batch_fast([self.plain("".join(pieces) + text[done:])], add_special_tokens=False)[0].ids
        for number in (self._special.keys() & ids) - {self._unknown_id}:  # it is an ordinary piece of the vocabulary
            raise InvalidRequestError(f"This tokenizer cannot spell {self._special[number].content!a} as plain text.")
        return [meant.get(number, number) for number in ids]

    def _marked_text(self, text: str) -> str:
        cuts = [found.start() + 1 for found in self._search(text, overlapping=True)]
        end = len(text.rstrip())
        # What follows it in the prompt may complete a spelling. And a normalizer may make one of wide letters.
        if any(text[at:end] in self._starts for at in range(max(end - self._longest, 0), end)) or (
            self._normalizer and not text.isascii() and self._pattern.search(self._normalizer.normalize_str(text))
        ):
            cuts = sorted([*cuts, end])
        return self._mark.join(text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])) if cuts else text

    def _search(self, text: str, overlapping: bool) -> Iterator[re.Match[str]]:
        at = 0
        while at < len(text):
            end = at + SEARCH_CHARACTERS
            if (found := self._pattern.search(text, at, end + self._longest)) and found.start() < end:
                yield found
                end = found.start() + 1 if overlapping else found.end()
            at = end

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """The copy, and the id that each alias's id stands for."""
        from tokenizers import AddedToken, Tokenizer

        copy: Any = Tokenizer.from_str(self._backend.to_str())
        copy.encode_special_tokens = True
        aliases = {
            number: AddedToken(self._aliases[each.content], lstrip=each.lstrip, rstrip=each.rstrip, normalized=False)
            for number, each in self._special.items()
        }
        copy.add_tokens([*aliases.values()])
        return copy, {copy.token_to_id(alias.content): number for number, alias in aliases.items()}
