"""Reads the options in a command's query string. One that the route does not know is refused, not ignored."""

from typing import Any

from fastapi import Request

from vattn.runtime import setting_values as parse
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief


class Query:
    def __init__(self, request: Request, *known: str) -> None:
        self._given = request.query_params
        for name, value in self._given.multi_items():
            if name not in known or not value:  # An empty name must not stand for every model.
                raise InvalidRequestError(f"The option {brief(f'{name}={value}')} is not supported.")

    @property
    def model(self) -> str | None:
        return self._given.get("model")

    def value(self, name: str, parser: parse.Parser, default: object) -> Any:
        try:
            return parser(self._given[name]) if name in self._given else default
        except ValueError as expected:
            raise InvalidRequestError(f"{name} must be {expected}, not {brief(self._given[name])}.") from None
