"""Log-probabilities in the shapes that OpenAI's and vLLM's responses give them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from vattn.runtime.api.calls.json_parts import SCALARS_PER_PART, Json, JsonParts, encode_items, json_array, json_object
from vattn.runtime.api.openai.token_bytes import token_bytes
from vattn.runtime.outputs import Logprob, TokenLogprobs
from vattn.runtime.scored_tokens import ScoredTokens
from vattn.runtime.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # What OpenAI sends for minus infinity, which JSON cannot hold.


def prompt_logprobs_json(positions: Iterable[TokenLogprobs | None]) -> JsonParts:
    """vLLM's `prompt_logprobs`: for each position, an object whose keys are token ids."""

    def describe(entry: Logprob) -> Json:
        return {"logprob": _finite(entry.logprob), "rank": entry.rank, "decoded_token": entry.decoded_token}

    items = ({str(token): describe(entry) for token, entry in each.items()} if each else None for each in positions)
    return json_array([encode_items(items)])


class LogprobWriter:
    """Shows the `top` likeliest tokens at each position. With no tokenizer, it names a token "token_id:N"."""

    def __init__(self, top: int, tokenizer: Tokenizer | None) -> None:
        self._top, self._tokenizer = top, tokenizer
        self._name = tokenizer.token_text if tokenizer else "token_id:{}".format

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[TokenLogprobs], offsets: Sequence[int]
    ) -> dict[str, JsonParts]:
        """The items of each of the four arrays, so that a prompt's and an output's can be joined."""

        def by_name(chosen: int, entries: TokenLogprobs) -> dict[str, float]:
            shown = (each for each in _by_rank(entries) if each[0] == chosen or each[1].rank <= self._top)
            return self._by_name((token, entry.logprob) for token, entry in shown)

        own = (_finite(entries[token].logprob) for token, entries in zip(token_ids, positions, strict=True))
        return self._arrays(token_ids, own, map(by_name, token_ids, positions), offsets)

    def for_echo(self, token_ids: Sequence[int], scored: ScoredTokens, offsets: Sequence[int]) -> dict[str, JsonParts]:
        """Like `for_completion`, for a prompt. It reads the arrays, because a call can have millions of values."""

        def for_every_token(items: Iterable[object]) -> Iterator[object]:
            """The first token has no log-probability. Nor have the last ones, if the request failed early."""
            return itertools.chain([None], items, [None] * (len(token_ids) - 1 - len(scored)))

        shown = slice(1, self._top + 1)
        own = map(_finite, scored.values[:: scored.width or 1])
        top = (
            self._by_name([*zip(ids[shown], values[shown], strict=True), (ids[0], values[0])])
            for _, ids, values in scored.rows()
        )
        return self._arrays(token_ids, for_every_token(own), for_every_token(top), offsets)

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[TokenLogprobs]) -> JsonParts:
        def describe(token: int, entries: TokenLogprobs) -> Json:
            top = [self._with_bytes(*each) for each in _by_rank(entries)[: self._top]]
            return self._with_bytes(token, entries[token]) | {"top_logprobs": top}

        items = (describe(*pair) for pair in zip(token_ids, positions, strict=True))
        return json_object({"content": json_array([encode_items(items)])})

    def _arrays(
        self, token_ids: Sequence[int], own: Iterable[object], top: Iterable[object], offsets: Sequence[int]
    ) -> dict[str, JsonParts]:
        return {
            "tokens": encode_items(map(self._name, token_ids), SCALARS_PER_PART),
            "token_logprobs": encode_items(own, SCALARS_PER_PART),
            "top_logprobs": encode_items(top),
            "text_offset": encode_items(offsets, SCALARS_PER_PART),
        }

    def _by_name(self, likeliest_first: Iterable[tuple[int, float]]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in likeliest_first:
            top.setdefault(self._name(token), _finite(value))  # Of two with one name, the likelier stays.
        return top

    def _with_bytes(self, token: int, entry: Logprob) -> Json:
        name = self._name(token)
        data = token_bytes(self._tokenizer, token, name) if self._tokenizer else name.encode()
        return {"token": name, "logprob": _finite(entry.logprob), "bytes": list(data)}


def _by_rank(entries: TokenLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(entries.items(), key=lambda item: item[1].rank)


def _finite(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB
