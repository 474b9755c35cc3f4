"""Which layers each pipeline stage has, and where their caches lie.

One ledger plans the pages of all ranks, so every stage must lay its cache out alike, whatever its layers are. The
common layout has, of each cache spec, as many places as the stage with the most layers of that spec needs. Each stage
puts its own layers in those places, in its own memory.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from vattn.kvmem.spec import LayerSpec


def split_layers(layers: int, stages: int) -> list[range]:
    """Left-over layers go to the stages just before the last, as the last has the head and the first the embedding."""
    each, left_over = divmod(layers, stages)
    counts = [each + (stages - 1 - left_over <= stage < stages - 1) for stage in range(stages)]
    return [range(start, end) for start, end in pairwise(accumulate(counts, initial=0))]


class StageLayout(NamedTuple):
    specs: tuple[LayerSpec, ...]  # one for each place
    places: tuple[int, ...]  # for each of the model's layers and then the drafter's, an index into `specs`


def common_layout(
    layer_specs: Sequence[LayerSpec], stages: int, drafter_specs: Sequence[LayerSpec] = ()
) -> StageLayout:
    """A drafter's layers belong to the last stage."""
    known: dict[tuple[LayerSpec, int], int] = {}  # by a spec, and by how many layers before it in its stage have that
    places = []
    by_stage = [list(layer_specs[layers.start : layers.stop]) for layers in split_layers(len(layer_specs), stages)]
    by_stage[-1] += drafter_specs
    for specs in by_stage:
        earlier = Counter[LayerSpec]()
        for spec in specs:
            places.append(known.setdefault((spec, earlier[spec]), len(known)))
            earlier[spec] += 1
    return StageLayout(tuple(spec for spec, _ in known), tuple(places))
