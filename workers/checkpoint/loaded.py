"""A model's parameters once they are loaded, by the names of their tensors, so that a trainer can replace them."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from vattn.workers.checkpoint.weights import Declared, Weights
from vattn.workers.spec.weights.manifest import WeightManifest


class LoadedWeights:
    """The loader fills it in. It keeps the weights' memory alive, so it must be dropped with the model."""

    def __init__(self) -> None:
        self.size, self.manifest = 0, WeightManifest()
        self._declared: Sequence[Declared] = ()
        self._users: dict[str, set[int]] = {}  # for each tensor, the indices of the parameters that are made of it

    def record(self, weights: Weights, declared: Sequence[Declared]) -> None:
        self._weights, self._declared, self.size = weights, declared, weights.size
        weights.checkpoint = None  # its files are about to be closed
        shapes = {}
        for index, (sources, _) in enumerate(declared):
            for source in sources:
                self._users.setdefault(source.name, set()).add(index)
                shapes[source.name] = source.stored_shape
        self.manifest = WeightManifest(shapes, weights.aliases)

    def update(self, tensors: Mapping[str, Tensor]) -> None:
        """Write this rank's parts of whole tensors over the old ones. Those that only other ranks hold are ignored."""
        self._weights.updates = tensors
        try:
            for index in sorted({index for name in tensors for index in self._users.get(name, ())}):
                sources, load = self._declared[index]
                load(sources)
        finally:
            self._weights.updates = {}
