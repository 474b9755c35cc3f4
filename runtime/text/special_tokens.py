"""Keeps the text of a conversation from becoming special tokens. Only the chat template may write those.

Before the template runs, the request's strings are *escaped*: a secret mark is inserted into each spelling of a special
token. So the spellings that are still whole in the rendered prompt are the template's own. An escaped prompt is
tokenized by a copy of the tokenizer that treats every spelling as plain text, and that knows the template's tokens by
secret aliases. A prompt with no marks is tokenized as usual.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vattn.runtime.errors import InvalidRequestError

SEARCH_CHARACTERS = 2**16  # searched at a time, because a regex search holds the GIL


def _secret() -> str:
    """Return random digits. A template's filters for case and for JSON do not change digits."""
    return f"{secrets.randbelow(10**16):016}"


def _trie_pattern(words: Iterable[str]) -> str:
    """A regex for the longest of the sorted words. It is a trie, since a flat one would try a thousand in turn."""
    branches = {first: [word[1:] for word in group] for first, group in itertools.groupby(words, lambda w: w[:1])}
    ends = branches.pop("", None)
    pattern = "|".join(re.escape(first) + _trie_pattern(rests) for first, rests in branches.items())
    return f"(?:{pattern}){'?' if ends else ''}" if pattern else ""


class SpecialTokenEscaper:
    """Any thread may use it."""

    def __init__(self, backend: Any, unknown_id: int | None) -> None:
        self._backend, self._unknown_id = backend, unknown_id
        self._special = {
            token_id: each for token_id, each in backend.get_added_tokens_decoder().items() if each.special
        }
        spellings = sorted(each.content for each in self._special.values())
        self._pattern = re.compile(_trie_pattern(spellings) or "(?!)")
        self._longest = max(map(len, spellings), default=0)
        self._partial_spellings = {each[:length] for each in spellings for length in range(1, len(each))}
        self._normalizer = backend.normalizer if any(each.normalized for each in self._special.values()) else None
        self._mark, secret = _secret(), _secret()
        self._aliases = {each: f"\0{secret}{index}\0" for index, each in enumerate(spellings)}

    def escape(self, value: Any) -> Any:
        """Return a copy of JSON-like data in which every string is escaped."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value

    def is_escaped(self, text: str) -> bool:
        return self._mark in text

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str) -> list[int]:
        """Tokenize a prompt that was rendered from escaped data."""
        backend, special_ids_by_alias = self._tokenizer_with_aliases
        pieces: list[str] = []
        done = 0
        for found in self._search(text, overlapping=False):
            pieces += text[done : found.start()], self._aliases[found[0]]
            done = found.end()
        ids = backend.encode_batch_fast([self.unescape("".join(pieces) + text[done:])], add_special_tokens=False)[0].ids
        for token_id in (self._special.keys() & ids) - {self._unknown_id}:  # The vocabulary has it as a plain word.
            raise InvalidRequestError(f"This tokenizer cannot spell {self._special[token_id].content!a} as plain text.")
        return [special_ids_by_alias.get(token_id, token_id) for token_id in ids]

    def _escape_text(self, text: str) -> str:
        cuts = [found.start() + 1 for found in self._search(text, overlapping=True)]
        end = len(text.rstrip())
        # The text may end with the start of a spelling, which the rest of the prompt could complete. Also, a
        # normalizer may turn full-width letters into a spelling. A mark at the end covers both.
        if any(text[at:end] in self._partial_spellings for at in range(max(end - self._longest, 0), end)) or (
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
    def _tokenizer_with_aliases(self) -> tuple[Any, dict[int, int]]:
        """The copy of the tokenizer, and a map from each alias's id to the id of its special token."""
        from tokenizers import AddedToken, Tokenizer

        copy: Any = Tokenizer.from_str(self._backend.to_str())
        copy.encode_special_tokens = True
        aliases = {
            token_id: AddedToken(self._aliases[each.content], lstrip=each.lstrip, rstrip=each.rstrip, normalized=False)
            for token_id, each in self._special.items()
        }
        copy.add_tokens([*aliases.values()])
        return copy, {copy.token_to_id(alias.content): token_id for token_id, alias in aliases.items()}
