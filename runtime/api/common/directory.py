"""Finds the model or adapter that a request names. HTTP, gRPC, the Serve handle and the batch job all do so here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vattn.runtime.errors import UnknownModelError
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.sampling_params import brief

ModelNames = Sequence[str] | Sequence[Sequence[str]]  # The names of one model, or a list of names for each model.


def names_by_model(names: ModelNames) -> list[list[str]]:
    return [list(map(str, names))] if isinstance(names[0], str) else [list(each) for each in names]


class ServedModel(NamedTuple):
    """A model, or a model with one of its named adapters."""

    number: int  # Its index in the server's `ModelSet`.
    names: list[str]
    frontend: Frontend
    adapter: LoRARequest | None = None
    parent: str | None = None  # The name of an adapter's model.

    @property
    def name(self) -> str:
        """The one that responses have."""
        return self.names[0]

    @property
    def adapters(self) -> dict[str, LoRARequest]:
        return self.frontend.adapters.named if self.frontend.adapters else {}

    def adapter_for(self, name: str | None) -> LoRARequest | None:
        """The adapter of one prompt, which may name another than its call's."""
        if name is None:
            return self.adapter
        if name not in (adapters := self.adapters):
            raise UnknownModelError(
                f"{self.parent or self.name} has no adapter {brief(name)}. A server takes adapters only by name, from "
                f"--lora-modules or /v1/load_lora_adapter, and it has: {', '.join(adapters) or 'none'}."
            )
        return adapters[name]


class ModelDirectory:
    """Any thread may use it. `frontends` returns one for each model, and raises while they are loading."""

    def __init__(self, names: ModelNames, frontends: Callable[[], Sequence[Frontend]]) -> None:
        self._names, self._frontends = names_by_model(names), frontends
        self._numbers = {name: number for number, own in enumerate(self._names) for name in own}

    def resolve(self, name: str | None) -> ServedModel:
        """A request that names no model gets the first."""
        if (number := self._numbers.get(name) if name else 0) is not None:
            return ServedModel(number, self._names[number], self._frontends()[number])
        served = self.all()
        if found := next((each for each in served if each.name == name), None):
            return found
        names = ", ".join(name for each in served for name in each.names)
        raise UnknownModelError(f"The model {brief(name)} does not exist. Served: {names}.")

    def models(self) -> list[ServedModel]:
        return [self.resolve(names[0]) for names in self._names]

    def all(self) -> list[ServedModel]:
        """The models, and then their adapters."""
        models = self.models()
        return models + [
            model._replace(names=[name], adapter=adapter, parent=model.name)
            for model in models
            for name, adapter in model.adapters.items()
        ]

    def number_of(self, name: str | None) -> int | None:
        """For a command, which applies to every model unless it names one."""
        return self.resolve(name).number if name else None
