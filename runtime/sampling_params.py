"""How a request's tokens are chosen, and when it stops."""

import itertools
import json
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.json_text import LONG_CHARACTERS, read_json_text
from vattn.runtime.lora_request import LoRARequest

GREEDY_BELOW = 1e-5  # A temperature below this samples greedily.
MAX_CHOICES = 16384  # Each choice is a request, and all are made before any runs.


class Bounds(NamedTuple):
    """The values that a numeric field accepts."""

    kind: type  # int or float
    low: float
    high: float = 2**31 - 1
    low_allowed: bool = True

    def check(self, name: str, value: Any) -> Any:
        kind, low, high, low_allowed = self
        fits = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
        number = int(value) if fits and kind is int else value  # numpy's integers do not compare with large ones
        if fits and low <= number <= high and (low_allowed or number != low):
            return kind(number)
        raise InvalidRequestError(f"{name} must be {self.description}, not {brief(value)}.")

    @property
    def description(self) -> str:
        kind, low, high, low_allowed = self
        if kind is int:
            return f"a whole number from {low} to {high}"
        return f"a number from {low:g} to {high:g}" if low_allowed else f"a number above {low:g} and at most {high:g}"


COUNT, BIAS = Bounds(int, 0), Bounds(float, -100, 100)
OPTIONAL_NUMBERS = {
    "seed": Bounds(int, -(2**63), 2**64 - 1),
    "max_tokens": Bounds(int, 1),
    "logprobs": COUNT,
    "prompt_logprobs": COUNT,
}
NUMBERS = OPTIONAL_NUMBERS | {
    "n": Bounds(int, 1, MAX_CHOICES),
    "temperature": Bounds(float, 0, 1e6),
    "top_p": Bounds(float, 0, 1, low_allowed=False),
    "top_k": Bounds(int, -1),
    "min_p": Bounds(float, 0, 1),
    "presence_penalty": Bounds(float, -2, 2),
    "frequency_penalty": Bounds(float, -2, 2),
    "repetition_penalty": Bounds(float, 1e-6, 1e6),
    "min_tokens": COUNT,
    "priority": Bounds(int, -(2**63), 2**63 - 1),
}
# A server may have defaults of its own for these fields of SamplingParams. See --generation-config.
DEFAULTABLE_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "skip_special_tokens"),
)


class _CheckedJson(str):
    """The text of a valid JSON object. Parameters are checked at each copy, and a large schema is slow to check."""


@dataclass
class StructuredOutputsParams:
    """What the output must match. Give exactly one. docs/structured-output.md describes each."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool = False

    def __post_init__(self) -> None:
        """Checks the fields. Afterwards `json` is text, and `choice` is a list."""
        if not isinstance(self.json_object, bool):
            raise InvalidRequestError(f"json_object must be true or false, not {brief(self.json_object)}.")
        given = [name for name in CONSTRAINTS[:-1] if getattr(self, name) is not None]
        if len(given) + self.json_object != 1:
            raise InvalidRequestError(f"structured_outputs takes exactly one of {', '.join(CONSTRAINTS)}.")
        if self.json is not None and not isinstance(self.json, _CheckedJson):
            self.json = _checked_json("The JSON schema", self.json)
        for name in {"regex", "grammar"}.intersection(given):
            checked_text(name, getattr(self, name))
        if self.choice is not None:
            self.choice = [checked_text("A choice", each) for each in _list("choice", self.choice)]
            if not self.choice:
                raise InvalidRequestError("choice must have at least one text.")


CONSTRAINTS = [each.name for each in fields(StructuredOutputsParams)]


@dataclass
class SamplingParams:
    """The names and defaults are vLLM's. docs/python.md describes each."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    structured_outputs: StructuredOutputsParams | None = None
    priority: int = 0  # A request with a lower number is admitted first.
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    lora_request: LoRARequest | None = None

    def __post_init__(self) -> None:
        """Checks everything that does not depend on the model. Afterwards each sequence is a list of its own."""
        for name, bounds in NUMBERS.items():
            if (value := getattr(self, name)) is not None or name not in OPTIONAL_NUMBERS:
                setattr(self, name, bounds.check(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).")
        for name in ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidRequestError(f"{name} must be true or false, not {brief(getattr(self, name))}.")

        if not isinstance(self.lora_request, LoRARequest | None):
            raise InvalidRequestError(f"lora_request must be a LoRARequest, not {brief(self.lora_request)}.")

        stops = [self.stop] if isinstance(self.stop, str) else _list("stop", self.stop)
        self.stop = [checked_text("A stop string", stop) for stop in stops]
        if "" in self.stop:
            raise InvalidRequestError("A stop string must not be empty.")
        if self.stop and not self.detokenize:
            raise InvalidRequestError("Stop strings need detokenize=True.")
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        self.bad_words = [checked_text("Each of bad_words", word) for word in _list("bad_words", self.bad_words)]
        if "" in self.bad_words:
            raise InvalidRequestError("bad_words must not have an empty string.")
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InvalidRequestError("allowed_token_ids is empty. Leave it out to allow every token.")
        if self.cache_salt is not None:
            checked_text("cache_salt", self.cache_salt)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise InvalidRequestError(f"logit_bias must map token ids to numbers, not {brief(self.logit_bias)}.")
            self.logit_bias = {
                COUNT.check("Each key of logit_bias", _from_json_key(token)): BIAS.check("A logit_bias", bias)
                for token, bias in self.logit_bias.items()
            }
        if self.structured_outputs is not None:
            self.structured_outputs = _checked_structured_outputs(self.structured_outputs)

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1

    def stop_ids(self, eos_token_ids: frozenset[int]) -> frozenset[int]:
        """All the tokens that end the output."""
        return frozenset(self.stop_token_ids or ()) | (frozenset() if self.ignore_eos else eos_token_ids)


class _Brief(reprlib.Repr):
    """Looks only at the start of a value, because `repr` of a huge one would hold the GIL for seconds."""

    def repr_str(self, x: str, level: int) -> str:
        return repr(x[:60])

    def repr_int(self, x: int, level: int) -> str:
        return "a number of over 38 digits" if x.bit_length() > 128 else repr(x)

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        return super().repr_dict(dict(itertools.islice(x.items(), self.maxdict + 1)), level)

    def repr_instance(self, x: Any, level: int) -> str:
        return repr(x)


def brief(value: object) -> str:
    """A short ASCII form of a value, for an error message."""
    text = _Brief().repr(value).encode("ascii", "backslashreplace").decode()
    return text if len(text) <= 60 else text[:57] + "..."


def checked_text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{what} must be text, not {brief(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{what} is not valid Unicode: a lone surrogate at {error.start}.") from None
    return value


def checked_object(what: str, value: object) -> dict[str, Any]:
    """A copy of a JSON object, which may be given as text."""
    copy: dict[str, Any] = read_json_text(_checked_json(what, value))
    return copy


def _checked_json(what: str, value: object) -> _CheckedJson:
    try:
        plain = read_json_text(value) if isinstance(value, str) else value
        text = json.dumps(plain, allow_nan=False)
        if "\\ud" in text:  # It may have a lone surrogate, which cannot be encoded.
            json.dumps(plain, ensure_ascii=False).encode()
        if len(text) > LONG_CHARACTERS:  # Such text is refused if it has too many values, so that must show here.
            read_json_text(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(plain, dict):
        raise InvalidRequestError(f"{what} must be a JSON object, not {brief(value)}.")
    return _CheckedJson(text)


def _checked_structured_outputs(value: Any) -> StructuredOutputsParams:
    """A checked copy of a StructuredOutputsParams, or one made from a dict of its fields."""
    given = vars(value) if isinstance(value, StructuredOutputsParams) else value
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"structured_outputs must be an object, not {brief(value)}.")
    given = {name: each for name, each in given.items() if each is not None}
    for name in given.keys() - CONSTRAINTS:
        raise InvalidRequestError(f"structured_outputs takes one of {', '.join(CONSTRAINTS)}, not {brief(name)}.")
    return StructuredOutputsParams(**given)


def _from_json_key(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isascii() and key.isdecimal() and len(key) < 20 else key


def _token_ids(name: str, value: Any) -> list[int]:
    ids = _list(name, value)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= COUNT.high:  # fast, for a whole vocabulary
        return ids
    return [COUNT.check(f"Each of {name}", token) for token in ids]


def _list(name: str, value: Any) -> list[Any]:
    if value is not None and (not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping)):
        raise InvalidRequestError(f"{name} must be a list, not {brief(value)}.")
    return [] if value is None else list(value)
