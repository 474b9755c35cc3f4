"""Log-probabilities in the shapes that OpenAI's and vLLM's replies give them."""

import re
from collections.abc import Sequence

from vattn.runtime.api.openai.errors import Json
from vattn.runtime.outputs import Logprob, TokenLogprobs
from vattn.runtime.text.tokenizer import Tokenizer

LEAST = -9999.0  # what OpenAI sends for minus infinity, which JSON cannot hold

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + nth): byte for nth, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > LEAST else LEAST


def by_token_id(scored: Sequence[TokenLogprobs | None]) -> list[Json | None]:
    """vLLM's `prompt_logprobs`."""

    def plain(entry: Logprob) -> Json:
        return {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}

    return [{str(token): plain(entry) for token, entry in each.items()} if each else None for each in scored]


class LogprobWriter:
    """Shows the `top` likeliest tokens at each position: as text or, with no tokenizer, as "token_id:N"."""

    def __init__(self, top: int, tokenizer: Tokenizer | None) -> None:
        self._top, self._tokenizer = top, tokenizer

    def for_completion(self, token_ids: Sequence[int], scored: Sequence[TokenLogprobs | None], offset: int) -> Json:
        """`offset` is the length of the tokens that came before these."""
        written: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entries in zip(token_ids, scored, strict=True):
            top: dict[str, float] = {}
            for other, entry in sorted((entries or {}).items(), key=lambda item: item[1].rank):
                if other == token or entry.rank <= self._top:
                    top.setdefault(self._name(other, entry), _finite(entry))  # of two that read alike, the likelier
            written["tokens"].append(self._name(token, entries[token] if entries else None))
            written["token_logprobs"].append(_finite(entries[token]) if entries else None)
            written["top_logprobs"].append(top or None)
            written["text_offset"].append(offset)
            offset += len(written["tokens"][-1])
        return written

    def for_chat(self, token_ids: Sequence[int], scored: Sequence[TokenLogprobs]) -> Json:
        content = []
        for token, entries in zip(token_ids, scored, strict=True):
            top = sorted(entries.items(), key=lambda item: item[1].rank)[: self._top]
            content.append(self._item(token, entries[token]) | {"top_logprobs": [self._item(*each) for each in top]})
        return {"content": content}

    def _name(self, token: int, entry: Logprob | None) -> str:
        if self._tokenizer is None:
            return f"token_id:{token}"
        return (entry and entry.decoded_token) or self._tokenizer.token_text(token)

    def _item(self, token: int, entry: Logprob) -> Json:
        name = self._name(token, entry)
        return {"token": name, "logprob": _finite(entry), "bytes": self._bytes(token, name)}

    def _bytes(self, token: int, name: str) -> list[int]:
        """A token that holds part of a character reads as U+FFFD. Its spelling in the vocabulary has the bytes."""
        if self._tokenizer and "\ufffd" in name:
            spelling = self._tokenizer.backend.id_to_token(token)
            if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
                return [int(fallback[1], 16)]
            if all(character in _BYTE_OF for character in spelling):
                return [_BYTE_OF[character] for character in spelling]
        return list(name.encode())
