"""The tokens that `allowed_token_ids` and `bad_words` leave to a request."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np


class TokenFilter:
    """It never changes, so requests share it. A bad word is a sequence of tokens that the output must not complete."""

    def __init__(self, vocab_size: int, allowed_ids: Sequence[int] | None, bad_words: Iterable[Sequence[int]]) -> None:
        self._vocab_size = vocab_size
        self._allowed_ids = None if allowed_ids is None else np.array(allowed_ids, np.int32)
        self._always_banned: list[int] = []
        # For the longer words, by their last token but one: the bytes of all tokens but the last, and the last token.
        self._endings: dict[int, list[tuple[bytes, int]]] = {}
        self._longest_prefix = 0
        for *prefix, last in bad_words:
            if prefix:
                self._endings.setdefault(prefix[-1], []).append((array("i", prefix).tobytes(), last))
                self._longest_prefix = max(self._longest_prefix, len(prefix))
            else:
                self._always_banned.append(last)

    def base_mask(self) -> np.ndarray:
        """The tokens that are allowed unless they complete a word of several tokens. Bit t stands for token t."""
        allowed = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        allowed[slice(self._vocab_size) if self._allowed_ids is None else self._allowed_ids] = True
        allowed[self._always_banned] = False
        return np.packbits(allowed, bitorder="little").view("<i4")

    def banned_after(self, tokens: "array[int]", prompt_length: int) -> list[int]:
        """The tokens that would complete a word that the output has begun. The prompt begins none, as in vLLM."""
        if not (endings := self._endings.get(tokens[-1])):
            return []
        tail = tokens[max(prompt_length, len(tokens) - self._longest_prefix) :].tobytes()
        return [last for prefix, last in endings if tail.endswith(prefix)]


def ban(mask: np.ndarray, token_ids: Iterable[int]) -> None:
    """Clear the tokens' bits in one request's mask. A tokenizer's EOS may lie beyond the model's vocabulary."""
    bits = mask.view(np.uint8).data
    for token in token_ids:
        if token < 8 * len(bits):
            bits[token >> 3] &= ~(1 << (token & 7))
