"""Reads a request's JSON. A field that nothing reads is refused, so that no feature is ignored in silence."""

import difflib
import json
from collections.abc import Sequence
from typing import Any, NoReturn

from vattn.runtime.api.openai.errors import Json
from vattn.runtime.api.openai.shapes import NULL, SWITCH, TEXT, number, record
from vattn.runtime.errors import InvalidRequestError, UnknownModelError
from vattn.runtime.json_text import read_json_text
from vattn.runtime.sampling_params import Bounds, brief, checked_text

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
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "spaces_between_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}
PART_UNSUPPORTED = {"stream_options": {"include_obfuscation": (False,)}}


def parse_json(data: bytes | str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return read_json_text(data, parse_constant=refuse)
    except RecursionError:
        raise InvalidRequestError("The body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None


def _same(one: Any, other: Any) -> bool:
    return one == other and isinstance(one, bool) == isinstance(other, bool)


class Body:
    """Take each field, then call `refuse_the_rest`. A null counts as absent. What was taken makes its `schema`."""

    def __init__(self, value: Any, what: str | None = None) -> None:
        """`what` names a part of a body."""
        if not isinstance(value, dict):
            raise InvalidRequestError(f"{what or 'The body'} must be a JSON object, not {brief(value)}.")
        self._left = {name: each for name, each in value.items() if each is not None}
        self._asked: dict[str, Json | Body] = {}
        self._needed: list[str] = []
        self._labels = () if what else LABELS
        self._unsupported = PART_UNSUPPORTED.get(what, {}) if what else UNSUPPORTED
        self.names = value.keys()  # nulls included

    def take(self, name: str, shape: Json, default: Any = None) -> Any:
        """The caller checks that it has the shape."""
        self._asked[name] = shape
        return self._left.pop(name, default)

    def need(self, name: str, shape: Json) -> Any:
        if name not in self._left:
            raise InvalidRequestError(f"{name} is required.")
        self._needed.append(name)
        return self.take(name, shape)

    def part(self, name: str, default: Json) -> "Body":
        self._asked[name] = part = Body(self._left.pop(name, default), name)
        return part

    def switch(self, name: str, default: bool = False) -> bool:
        if not isinstance(value := self.take(name, SWITCH, default), bool):
            raise InvalidRequestError(f"{name} must be true or false, not {brief(value)}.")
        return value

    def count(self, name: str, least: int = 0) -> int | None:
        bounds = Bounds(int, least)
        return None if (value := self.take(name, number(bounds))) is None else int(bounds.check(name, value))

    def text(self, name: str, shape: Json = TEXT) -> str | None:
        return None if (value := self.take(name, shape)) is None else checked_text(name, value)

    def schema(self) -> Json:
        """Of all the bodies that would be read as this one was."""
        unread = {
            name: {"enum": [*values, None], "description": "Not supported."}
            for name, values in self._unsupported.items()
        }
        asked = {name: each.schema() if isinstance(each, Body) else each for name, each in self._asked.items()}
        shape = record({name: asked.pop(name) for name in self._needed}, **asked)
        shape["properties"] = (
            unread | {name: {"description": "Ignored."} for name in sorted(self._labels)} | shape["properties"]
        )
        return shape | {"additionalProperties": NULL}

    def check_model(self, model_names: Sequence[str]) -> None:
        if (model := self.text("model")) and model not in model_names:
            raise UnknownModelError(f"The model {brief(model)} does not exist. Served: {', '.join(model_names)}.")

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name in self._labels or any(_same(value, each) for each in self._unsupported.get(name, ())):
                continue
            if name in self._unsupported:
                harmless = "".join(f" or send {json.dumps(each)}" for each in self._unsupported[name][:1])
                raise InvalidRequestError(f"{name} is not supported. Leave it out{harmless}.")
            near = difflib.get_close_matches(name[:100], self._asked, 1, 0.8)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InvalidRequestError(f"The field {brief(name)} is not supported.{hint}")
