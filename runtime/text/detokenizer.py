"""Token ids to text as they come, watching for stop strings."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.text.tokenizer import Tokenizer


class Detokenizer:
    """It gives out no part of a character, and nothing that may yet turn out to begin a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, markers: Sequence[str] = ()
    ) -> None:
        """`markers` are never skipped as special tokens."""
        self._tokenizer, self._params = tokenizer, params
        self._stops = list(params.stop or ())
        self._longest = max(map(len, self._stops), default=0)
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if markers:
            self._skipped = self._skipped.difference(map(tokenizer.added_tokens.get, markers))
        self._inside = not self._skipped.issuperset(prompt)  # text has come before, so a leading space counts
        self._stream = DecodeStream(tokenizer.anchor if self._inside else None)
        self._unread: list[int] = []  # tokens that end inside a character
        self._held = ""
        self._count = 0
        self._searched = 0  # characters after the last that was given out; no stop string may end among them
        self.stop: str | None = None

    def add(self, token_id: int) -> str:
        """The text that is now certain. If a stop string is complete, `stop` is set, and that was the last text."""
        self._count += 1
        if token_id in self._skipped:
            return ""
        new = self._decode(token_id)
        if not self._stops:
            return new
        text = self._held + new
        # A stop string may be complete in the part of a token that comes before a broken character.
        known = text + self._decode_unread().rstrip("\ufffd")
        if (last := self._cut_at_stop(known)) is not None:
            return last
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        certain = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held, self._searched = text[certain:], len(known) - certain
        return text[:certain]

    def flush(self) -> str:
        """What is left when the output ends for another reason."""
        return self._held + self._decode_unread()

    def _decode(self, token_id: int) -> str:
        self._unread.append(token_id)
        try:
            text: str | None = self._stream.step(self._tokenizer.backend, token_id)
        except Exception:  # its one error: an invalid byte changed text that it had already given out
            self._stream = DecodeStream(self._tokenizer.anchor)
            text = self._decode_unread()
        if text:
            self._inside = True
            self._unread.clear()
        return text or ""

    def _decode_unread(self) -> str:
        decode = self._tokenizer.decode_inside if self._inside else self._tokenizer.decode
        return decode(self._unread) if self._unread else ""

    def _cut_at_stop(self, text: str) -> str | None:
        if self._count <= self._params.min_tokens:
            return None
        starts = ((text.find(stop, max(self._searched - len(stop) + 1, 0)), stop) for stop in self._stops)
        found = [(at + len(stop), at, stop) for at, stop in starts if at >= 0]
        if not found:
            return None
        end, start, self.stop = min(found)
        return text[: end if self._params.include_stop_str_in_output else start]
