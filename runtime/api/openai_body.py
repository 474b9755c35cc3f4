"""Reads a request's JSON. A field that nothing reads is refused, so that no feature is ignored in silence."""

import difflib
import json
from collections.abc import Sequence
from typing import Any, NoReturn

from vattn.runtime.api.openai_errors import UnknownModelError
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief, checked_text

LONG_BODY_BYTES = 2**21

# These label a request. They do not change the answer.
LABELS = frozenset({"metadata", "prompt_cache_key", "safety_identifier", "service_tier", "user"})

# Features that are not supported, each with the values that ask for nothing. Clients send those unasked.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_obfuscation": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "priority": (0,),
    "spaces_between_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}


def parse_json(data: bytes | str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    def read_int(digits: str) -> int:
        return int(digits)

    try:
        # The parser keeps every other thread waiting, except while it calls Python.
        return json.loads(data, parse_constant=refuse, parse_int=read_int if len(data) > LONG_BODY_BYTES else None)
    except RecursionError:
        raise InvalidRequestError("The body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None


class Body:
    """Take each field, then call `refuse_the_rest`. A null counts as absent."""

    def __init__(self, value: Any, what: str = "The body") -> None:
        if not isinstance(value, dict):
            raise InvalidRequestError(f"{what} must be a JSON object, not {brief(value)}.")
        self._left = {name: each for name, each in value.items() if each is not None}
        self._asked: list[str] = []
        self.names = value.keys()  # nulls included

    def take(self, name: str, default: Any = None) -> Any:
        self._asked.append(name)
        return self._left.pop(name, default)

    def need(self, name: str) -> Any:
        if name not in self._left:
            raise InvalidRequestError(f"{name} is required.")
        return self.take(name)

    def switch(self, name: str, default: bool = False) -> bool:
        if not isinstance(value := self.take(name, default), bool):
            raise InvalidRequestError(f"{name} must be true or false, not {brief(value)}.")
        return value

    def count(self, name: str, least: int = 0) -> int | None:
        value: int | None = self.take(name)
        if value is not None and (type(value) is not int or not least <= value < 2**31):
            raise InvalidRequestError(f"{name} must be a whole number from {least} to {2**31 - 1}, not {brief(value)}.")
        return value

    def text(self, name: str) -> str | None:
        return None if (value := self.take(name)) is None else checked_text(name, value)

    def check_model(self, model_names: Sequence[str]) -> None:
        if (model := self.text("model")) and model not in model_names:
            raise UnknownModelError(f"The model {brief(model)} does not exist. Served: {', '.join(model_names)}.")

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name in LABELS or value in UNSUPPORTED.get(name, ()):
                continue
            if name in UNSUPPORTED:
                harmless = "".join(f" or send {json.dumps(each)}" for each in UNSUPPORTED[name][:1])
                raise InvalidRequestError(f"{name} is not supported. Leave it out{harmless}.")
            near = difflib.get_close_matches(name[:100], self._asked, 1, 0.8)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InvalidRequestError(f"The field {brief(name)} is not supported.{hint}")
