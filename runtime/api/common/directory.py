"""Finds the model that a request names. HTTP, gRPC, the Serve handle and the batch job all do so here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vattn.runtime.errors import UnknownModelError
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.sampling_params import brief

ModelNames = Sequence[str] | Sequence[Sequence[str]]  # The names of one model, or a list of names for each model.


def names_by_model(names: ModelNames) -> list[list[str]]:
    return [list(map(str, names))] if isinstance(names[0], str) else [list(each) for each in names]


class ServedModel(NamedTuple):
    number: int  # Its index in the server's `ModelSet`.
    names: list[str]
    frontend: Frontend

    @property
    def name(self) -> str:
        """The one that responses and metrics have."""
        return self.names[0]


class ModelDirectory:
    """Any thread may use it. `frontends` returns one for each model, and raises while they are loading."""

    def __init__(self, names: ModelNames, frontends: Callable[[], Sequence[Frontend]]) -> None:
        self._names, self._frontends = names_by_model(names), frontends
        self._numbers = {name: number for number, own in enumerate(self._names) for name in own}

    def resolve(self, name: str | None) -> ServedModel:
        """A request that names no model gets the first."""
        frontends = self._frontends()
        if (number := self._numbers.get(name) if name else 0) is None:
            raise UnknownModelError(f"The model {brief(name)} does not exist. Served: {', '.join(self._numbers)}.")
        return ServedModel(number, self._names[number], frontends[number])

    def all(self) -> list[ServedModel]:
        return [self.resolve(names[0]) for names in self._names]

    def number_of(self, name: str | None) -> int | None:
        """For a command, which applies to every model unless it names one."""
        return self.resolve(name).number if name else None
