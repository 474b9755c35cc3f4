"""Log-probabilities in the shapes that OpenAI's and vLLM's responses give them."""

from collections.abc import Sequence

from vattn.runtime.api.calls.json_parts import Json, JsonParts, encode_items, json_array, json_object
from vattn.runtime.api.openai.token_bytes import token_bytes
from vattn.runtime.outputs import Logprob, TokenLogprobs
from vattn.runtime.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # What OpenAI sends for minus infinity, which JSON cannot hold.


def prompt_logprobs_json(positions: Sequence[TokenLogprobs | None]) -> JsonParts:
    """vLLM's `prompt_logprobs`: for each position, an object whose keys are token ids."""

    def describe(entry: Logprob) -> Json:
        return {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}

    items = ({str(token): describe(entry) for token, entry in each.items()} if each else None for each in positions)
    return json_array([encode_items(items)])


class LogprobWriter:
    """Shows the `top` likeliest tokens at each position. With no tokenizer, it names a token "token_id:N"."""

    def __init__(self, top: int, tokenizer: Tokenizer | None) -> None:
        self._top, self._tokenizer = top, tokenizer

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[TokenLogprobs | None], offsets: Sequence[int]
    ) -> dict[str, JsonParts]:
        """The items of each of the four arrays, so that a prompt's and an output's can be joined."""
        pairs = list(zip(token_ids, positions, strict=True))
        return {
            "tokens": encode_items(self._name(token, entries[token] if entries else None) for token, entries in pairs),
            "token_logprobs": encode_items(_finite(entries[token]) if entries else None for token, entries in pairs),
            "top_logprobs": encode_items(
                self._by_name(token, entries) if entries else None for token, entries in pairs
            ),
            "text_offset": encode_items(offsets),
        }

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[TokenLogprobs]) -> JsonParts:
        def describe(token: int, entries: TokenLogprobs) -> Json:
            top = [self._with_bytes(*each) for each in _by_rank(entries)[: self._top]]
            return self._with_bytes(token, entries[token]) | {"top_logprobs": top}

        items = (describe(*pair) for pair in zip(token_ids, positions, strict=True))
        return json_object({"content": json_array([encode_items(items)])})

    def _by_name(self, chosen: int, entries: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, entry in _by_rank(entries):
            if token == chosen or entry.rank <= self._top:
                top.setdefault(self._name(token, entry), _finite(entry))  # Of two with one name, the likelier stays.
        return top

    def _name(self, token: int, entry: Logprob | None) -> str:
        if self._tokenizer is None:
            return f"token_id:{token}"
        return (entry and entry.decoded_token) or self._tokenizer.token_text(token)

    def _with_bytes(self, token: int, entry: Logprob) -> Json:
        name = self._name(token, entry)
        data = token_bytes(self._tokenizer, token, name) if self._tokenizer else name.encode()
        return {"token": name, "logprob": _finite(entry), "bytes": list(data)}


def _by_rank(entries: TokenLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(entries.items(), key=lambda item: item[1].rank)


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > MIN_LOGPROB else MIN_LOGPROB
