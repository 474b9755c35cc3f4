"""The memory of one rank's weights, and the list of what to load into it."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.checkpoint.read_ahead import ReadAhead
from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.checkpoint.uploader import Uploader

# Dummy weights have the size of a trained model's. With much smaller ones every attention score is about 0, which
# unduly speeds up a softmax that skips rescaling, and the GPU draws less power. Both would make benchmarks too fast.
DUMMY_STD = 0.02

Load = Callable[[Sequence[Source]], None]  # fills a parameter's memory from its sources
Declared = tuple[Sequence[Source], Load]


class Weights:
    """Layers declare their parameters here while the model is built, and `load` then fills them all.

    The same declarations get the same addresses from a cleared arena. So a worker wakes by building and loading its
    model again, and its CUDA graphs stay valid.
    """

    def __init__(self, checkpoint: Checkpoint | None, dtype: torch.dtype, arena: Arena | None) -> None:
        """With no checkpoint, the weights are random (`--load-format dummy`). With no arena, torch holds them."""
        self.checkpoint, self.dtype, self._arena = checkpoint, dtype, arena
        self.size = 0  # the bytes that it has allocated
        self.device = self.empty((0,)).device
        self.random = torch.Generator(self.device).manual_seed(0)
        self.aliases: dict[str, str] = {}  # other names by which a trainer may know a declared tensor
        self.skipped: Collection[str] = ()  # the names of the tensors that `load` leaves unfilled
        self.is_inherited = False  # then `load` fills none
        self.updates: Mapping[str, Tensor] = {}  # while it has any, only these are loaded, in place of the checkpoint's
        self.uploader: Uploader | None = None  # while it loads a checkpoint onto a GPU
        self._declared: list[tuple[Parameter, Load]] = []

    @property
    def has_arena(self) -> bool:
        return self._arena is not None

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        tensor = self._arena.empty(shape, dtype) if self._arena else torch.empty(shape, dtype=dtype)
        self.size += tensor.nbytes
        return tensor

    def declare(self, parameter: Parameter, load: Load) -> None:
        self._declared.append((parameter, load))

    def load(self, factors: Mapping[str, float]) -> list[Declared]:
        """Fill every declared parameter. A source that `factors` names is also multiplied by that number."""

        def scaled(source: Source) -> Source:
            return replace(source, factor=source.factor * factors[source.name]) if source.name in factors else source

        # The list moves to the caller, as here it is part of a reference cycle that would keep the weights alive.
        declared: list[Declared] = [([*map(scaled, parameter.sources)], load) for parameter, load in self._declared]
        self._declared = []
        if self.checkpoint:
            self._load_with_read_ahead(self.checkpoint, declared)
        else:
            for sources, load in declared:
                load(sources)
        return declared

    def _load_with_read_ahead(self, checkpoint: Checkpoint, declared: Sequence[Declared]) -> None:
        wanted = (source for sources, _ in declared for source in sources if self.is_loading(source))
        with ReadAhead(checkpoint, wanted) as read_ahead, contextlib.ExitStack() as stack:
            if self.device.type == "cuda":
                self.uploader = stack.enter_context(Uploader())
                stack.callback(setattr, self, "uploader", None)
            for sources, load in declared:
                read_ahead.advance(filter(self.is_loading, sources))
                load(sources)

    def is_loading(self, source: Source) -> bool:
        """A parameter's `Load` must leave the rows of its other sources as they are."""
        if self.updates:
            return source.name in self.updates
        return not (self.is_inherited or source.name in self.skipped)

    def fill_random_bytes(self, out: Tensor) -> None:
        out.view(torch.uint8).random_(generator=self.random)

    def fill_dummy(self, out: Tensor, source: Source) -> None:
        if source.dummy_value is None:
            out.normal_(source.offset, DUMMY_STD * source.dummy_scale, generator=self.random)
        else:
            out.fill_(source.dummy_value)
