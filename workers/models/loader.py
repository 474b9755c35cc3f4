"""Builds a rank's slice of a model."""

import pkgutil
from typing import Protocol

import torch

from vattn.kvmem.arena import Arena
from vattn.workers.attention.step import StepAttention
from vattn.workers.config import WorkerConfig
from vattn.workers.models.families import FAMILIES
from vattn.workers.models.weights import open_weights
from vattn.workers.shard import Shard


class Ends(Protocol):
    embedding: torch.Tensor

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class Model(Protocol):
    @property
    def vocabulary(self) -> Ends: ...

    def forward(self, token_ids: torch.Tensor, attention: StepAttention) -> torch.Tensor: ...


def load_model(config: WorkerConfig, shard: Shard, arena: Arena | None) -> Model:
    name = "general:General" if config.model.general else FAMILIES[config.model.architecture].model
    family = pkgutil.resolve_name(f"{__package__}.{name}")
    with open_weights(config.model, config.load_format, getattr(torch, config.dtype), arena) as weights:
        model: Model = family(config.model, weights, shard)
    return model
