"""Results that are computed only when they are read, which is how neighbouring layers share a kernel.

A model file writes `x += mlp(norm(x))`. The norm and the MLP each return a `Deferred`, and whatever reads one picks
the kernel. So a matmul of a few rows applies the norm itself, a norm writes FP8 if the matmul after it takes FP8, and
the last matmul adds straight to the residual.
"""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from vattn.workers.kernels.fp8 import Fp8Activations
from vattn.workers.kernels.hopper.skinny_matmul import DeferredNorm


class Deferred(ABC):
    """Activations, [tokens, width], that are not computed yet. Read them once, and before their inputs change."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int:
        """The number of tokens."""

    @abstractmethod
    def compute(self) -> Tensor: ...

    def compute_for_fp8(self) -> Tensor | Fp8Activations:
        """For a matmul with FP8 weights. The result is quantised already if the same kernel can do that."""
        return self.compute()

    def compute_for_skinny_matmul(self) -> Tensor | DeferredNorm:
        """For Hopper's matmul of a few rows, which can apply a norm to its input."""
        return self.compute()

    def compute_partial_sums(self) -> Tensor:
        """[any number, tokens, width], for a kernel that adds them up as it reads them."""
        return self.compute()[None]

    def add_to_residual(self, residual: Tensor) -> Tensor | None:
        """Add the result to `residual` in place, or else return partial sums for the next norm to add."""
        residual += self.compute()
        return None


Activations = Tensor | Deferred


def computed(x: Activations) -> Tensor:
    return x if isinstance(x, Tensor) else x.compute()


def computed_for_fp8(x: Activations) -> Tensor | Fp8Activations:
    return x if isinstance(x, Tensor) else x.compute_for_fp8()


def computed_for_skinny_matmul(x: Activations) -> Tensor | DeferredNorm:
    return x if isinstance(x, Tensor) else x.compute_for_skinny_matmul()


class PendingUpdate(ABC):
    """An addition to the residual whose kernel can also apply the norms that read the residual next."""

    __slots__ = ()

    @abstractmethod
    def add_to(self, residual: Tensor, next_weights: Tensor | None = None) -> Tensor | None:
        """In place. With `next_weights`, [count, width], it returns the new residual's norm by each of those."""


class Residual:
    """The residual stream, which a model's blocks add to with `+=`, and which only norms read.

    A layer may leave its addition to the next norm, whose kernel reads the stream anyway. So a norm must come between
    any two additions.
    """

    __slots__ = ("_pending", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # [tokens, hidden_size]
        # What is still to be added to `tensor`. A tensor holds partial sums, [any number, tokens, hidden_size].
        self._pending: Tensor | PendingUpdate | None = None

    def __iadd__(self, update: Activations | PendingUpdate) -> Self:
        assert self._pending is None, "no norm has read the residual since the last addition"
        if isinstance(update, Tensor):
            self.tensor += update
        else:
            self._pending = update if isinstance(update, PendingUpdate) else update.add_to_residual(self.tensor)
        return self

    def take_pending(self) -> Tensor | PendingUpdate | None:
        """The caller must add it to `tensor`."""
        pending, self._pending = self._pending, None
        return pending

    def whole(self) -> Tensor:
        """For a reader that is not a norm."""
        if isinstance(pending := self.take_pending(), PendingUpdate):
            pending.add_to(self.tensor)
        elif pending is not None:
            self.tensor += pending.sum(0, dtype=torch.float32)
        return self.tensor
