"""How a LoRA adapter lies in device memory. The driver needs only its size, and the workers the rest."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vattn.kvmem.geometry import round_up

ALIGNMENT = 64  # in elements


class LinearShape(NamedTuple):
    """One rank's part of a linear layer, which may compute several of the checkpoint's modules at once."""

    modules: tuple[str, ...]  # the names of their weights
    inputs: int
    outputs: int

    def rank_in(self, ranks: Mapping[str, int]) -> int:
        """The largest LoRA rank that an adapter has for one of its modules. The others are padded with zeros."""
        return max(ranks.get(module, 0) for module in self.modules)

    def elements(self, rank: int) -> int:
        """Each module's A, [modules, rank, inputs], and then the transposes of their Bs together, [rank, outputs]."""
        return round_up(rank * (len(self.modules) * self.inputs + self.outputs), ALIGNMENT)


def adapter_elements(linears: Iterable[LinearShape], ranks: Mapping[str, int]) -> int:
    return sum(linear.elements(linear.rank_in(ranks)) for linear in linears)
