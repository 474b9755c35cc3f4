"""Turns token ids into text, one token at a time."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.text.tokenizer import Tokenizer


class Detokenizer:
    """It returns only whole characters, and spaces the text as a continuation of the prompt."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, markers: Sequence[str] = ()
    ) -> None:
        """`markers` are kept in the text even if they are special tokens."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if markers:
            self._skipped = self._skipped.difference(map(tokenizer.added_tokens.get, markers))
        self._follows_text = not self._skipped.issuperset(prompt)  # If so, a leading space is part of the text.
        self._stream = DecodeStream(tokenizer.context_ids if self._follows_text else None)
        self._pending: list[int] = []  # tokens that end in the middle of a character

    def skips(self, token_id: int) -> bool:
        return token_id in self._skipped

    def add(self, token_id: int) -> str:
        """Return the text that this token completes."""
        if token_id in self._skipped:
            return ""
        self._pending.append(token_id)
        try:
            text: str | None = self._stream.step(self._tokenizer.backend, token_id)
        except Exception:  # Its only error is that an invalid byte has changed text that it had already returned.
            self._stream = DecodeStream(self._tokenizer.context_ids)
            text = self.flush()
        if text:
            self._follows_text = True
            self._pending.clear()
        return text or ""

    def flush(self) -> str:
        """Return the text of the tokens that `add` is still holding back. This changes no state."""
        decode = self._tokenizer.decode_continuation if self._follows_text else self._tokenizer.decode
        return decode(self._pending) if self._pending else ""
