"""Token ids to text as they come, watching for stop strings."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.tokenizer import Tokenizer

CONTEXT_TOKENS = 6


class Detokenizer:
    """It gives out no part of a character, and nothing that may yet turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = list(params.stop or ())
        self._longest = max(map(len, self._stops), default=0)
        # The prompt's end tells the decoder whether the first token's leading space counts.
        context = list(prompt[-CONTEXT_TOKENS:])
        whole = not tokenizer.decode(context).endswith("\ufffd")
        self._stream = DecodeStream(context if whole else None, params.skip_special_tokens)
        self._unread: list[int] = []  # tokens that end inside a character
        self._held = ""
        self._count = 0
        self.stop: str | None = None

    def add(self, token_id: int) -> str:
        """The text that is now certain. If a stop string is complete, `stop` is set, and that was the last text."""
        self._count += 1
        self._unread.append(token_id)
        try:
            text = self._stream.step(self._tokenizer.backend, token_id)
        except Exception:  # its one error: an invalid byte changed text that it had already given out
            self._stream = DecodeStream(None, self._params.skip_special_tokens)
            text = self._decode_unread()
        if text is None:
            # A stop string may be complete in the part of the token that comes before the broken character.
            partial = self._held + self._decode_unread().rstrip("\ufffd") if self._stops else ""
            return self._cut_at_stop(partial) or ""
        self._unread.clear()
        text = self._held + text
        if (last := self._cut_at_stop(text)) is not None:
            return last
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        certain = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What is left when the output ends for another reason."""
        return self._held + self._decode_unread()

    def _decode_unread(self) -> str:
        return self._tokenizer.decode(self._unread, self._params.skip_special_tokens) if self._unread else ""

    def _cut_at_stop(self, text: str) -> str | None:
        if self._count <= self._params.min_tokens:
            return None
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if not found:
            return None
        end, start, self.stop = min(found)
        return text[: end if self._params.include_stop_str_in_output else start]
