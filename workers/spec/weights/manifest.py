"""The tensors that the workers hold. The driver checks new weights against this before it sends any."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from vattn.workers.spec.weights.lora import LinearShape
from vattn.workers.spec.weights.names import HARMLESS, VISION, standard_name


@dataclass(frozen=True)
class WeightManifest:
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the whole tensors, by standard name
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names for some of those, such as a tied head's
    linears: tuple[tuple[LinearShape, ...], ...] = ()  # for each rank, the layers that can take a LoRA adapter

    def __or__(self, other: "WeightManifest") -> "WeightManifest":
        """The tensors of two ranks together."""
        return WeightManifest(
            {**self.shapes, **other.shapes}, {**self.aliases, **other.aliases}, self.linears + other.linears
        )

    def find(self, name: str) -> str | None:
        """The name under which the workers hold a tensor, or None if they have none such."""
        name = standard_name(name)
        return next((each for each in (name, self.aliases.get(name)) if each in self.shapes), None)

    def may_ignore(self, name: str) -> bool:
        """Whether a tensor that the workers do not hold has no bearing on their output."""
        return bool(HARMLESS.search(name)) and not (VISION.search(name) and self._has_vision)

    @cached_property
    def _has_vision(self) -> bool:
        return any(map(VISION.search, self.shapes))
