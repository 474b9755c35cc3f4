"""How a request's tokens are chosen, and when it stops."""

import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from vattn.runtime.errors import InvalidRequestError

GREEDY_BELOW = 1e-5
MAX_CHOICES = 16384  # each is a request, made before any runs


@dataclass
class StructuredOutputsParams:
    """What the output must match. Give exactly one. docs/structured-output.md describes each."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool = False

    def __post_init__(self) -> None:
        """Afterwards `json` is text, and `choice` a list."""
        if not isinstance(self.json_object, bool):
            raise InvalidRequestError(f"json_object must be true or false, not {brief(self.json_object)}.")
        given = [name for name in CONSTRAINTS[:-1] if getattr(self, name) is not None]
        if len(given) + self.json_object != 1:
            raise InvalidRequestError(f"structured_outputs takes exactly one of {', '.join(CONSTRAINTS)}.")
        if self.json is not None:
            self.json = json.dumps(checked_object("The JSON schema", self.json))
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

    def __post_init__(self) -> None:
        """Checks all that needs no model. Afterwards `stop` and `stop_token_ids` are lists."""
        self.n = _integer("n", self.n, 1, MAX_CHOICES)
        self.temperature = _real("temperature", self.temperature, 0, 1e6)
        self.top_p = _real("top_p", self.top_p, 0, 1, low_allowed=False)
        self.top_k = _integer("top_k", self.top_k, -1)
        self.min_p = _real("min_p", self.min_p, 0, 1)
        self.presence_penalty = _real("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _real("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _real("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        self.min_tokens = _integer("min_tokens", self.min_tokens, 0)
        if self.seed is not None:
            self.seed = _integer("seed", self.seed, -(2**63), 2**64 - 1)
        for name, least in (("max_tokens", 1), ("logprobs", 0), ("prompt_logprobs", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, _integer(name, getattr(self, name), least))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).")
        for name in ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidRequestError(f"{name} must be true or false, not {brief(getattr(self, name))}.")

        stops = [self.stop] if isinstance(self.stop, str) else _list("stop", self.stop)
        self.stop = [checked_text("A stop string", stop) for stop in stops]
        if "" in self.stop:
            raise InvalidRequestError("A stop string must not be empty.")
        if self.stop and not self.detokenize:
            raise InvalidRequestError("Stop strings need detokenize=True.")
        ids = _list("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [_integer("Each of stop_token_ids", token, 0) for token in ids]
        if self.cache_salt is not None:
            checked_text("cache_salt", self.cache_salt)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise InvalidRequestError(f"logit_bias must map token ids to numbers, not {brief(self.logit_bias)}.")
            self.logit_bias = {
                _integer("Each key of logit_bias", _from_json_key(token), 0): _real("A logit_bias", bias, -100, 100)
                for token, bias in self.logit_bias.items()
            }
        if self.structured_outputs is not None:
            self.structured_outputs = _constraint(self.structured_outputs)

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1


def brief(value: object) -> str:
    """A value as an error message shows it."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number of over 38 digits"
    text = ascii(value)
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
    try:
        plain = json.loads(value) if isinstance(value, str) else value
        copy = json.loads(json.dumps(plain, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(copy, dict):
        raise InvalidRequestError(f"{what} must be a JSON object, not {brief(value)}.")
    return copy


def _constraint(value: Any) -> StructuredOutputsParams:
    """A checked copy, also from a dict of its fields."""
    given = vars(value) if isinstance(value, StructuredOutputsParams) else value
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"structured_outputs must be an object, not {brief(value)}.")
    given = {name: each for name, each in given.items() if each is not None}
    for name in given.keys() - CONSTRAINTS:
        raise InvalidRequestError(f"structured_outputs takes one of {', '.join(CONSTRAINTS)}, not {brief(name)}.")
    return StructuredOutputsParams(**given)


def _from_json_key(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _list(name: str, value: Any) -> list[Any]:
    if value is not None and (not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping)):
        raise InvalidRequestError(f"{name} must be a list, not {brief(value)}.")
    return [] if value is None else list(value)


def _integer(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InvalidRequestError(f"{name} must be a whole number from {low} to {high}, not {brief(value)}.")
    return int(value)


def _real(name: str, value: Any, low: float, high: float, low_allowed: bool = True) -> float:
    number: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high or (number == low and not low_allowed):
        bounds = f"from {low:g} to {high:g}" if low_allowed else f"above {low:g} and at most {high:g}"
        raise InvalidRequestError(f"{name} must be a number {bounds}, not {brief(value)}.")
    return float(number)
