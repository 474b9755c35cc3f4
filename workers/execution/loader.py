"""Builds one rank's part of a model and loads its weights, at start-up and again on waking."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from vattn.kvmem.arena import Arena
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.cache_scales import cache_scale_factors
from vattn.workers.checkpoint.reader import open_checkpoint
from vattn.workers.checkpoint.unused import report_unused
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.quant.methods import choose_method
from vattn.workers.models.bert import Bert
from vattn.workers.shard import Shard
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.vision.model import VisionLanguageModel

M = TypeVar("M")


class EmbeddingAndHead(Protocol):
    embedding: torch.Tensor

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class Model(Protocol):
    @property
    def vocabulary(self) -> EmbeddingAndHead: ...

    def forward(self, token_ids: torch.Tensor, attention: StepAttention) -> torch.Tensor: ...


def load_model(config: WorkerConfig, shard: Shard, arena: Arena | None) -> Model:
    name = (
        "transformers_model:TransformersModel"
        if config.model.runs_on_transformers
        else FAMILIES[config.model.architecture].model
    )
    family: Callable[[LayerContext], Model] = pkgutil.resolve_name(
        f"vattn.workers.models.{name}"
    )  # by name, since transformers_model.py imports transformers
    if config.model.vision:
        family = functools.partial(VisionLanguageModel, family)
    return load_weights(family, config, shard, arena)


def load_encoder(config: WorkerConfig, shard: Shard, arena: Arena | None) -> Bert:
    return load_weights(Bert, config, shard, arena)


def load_weights(
    family: Callable[[LayerContext], M], config: WorkerConfig, shard: Shard, arena: Arena | None, reads_all: bool = True
) -> M:
    """If it `reads_all` of the checkpoint, any tensors that it leaves are reported."""
    with contextlib.nullcontext() if config.load_format == "dummy" else open_checkpoint(config.model) as checkpoint:
        weights = Weights(checkpoint, getattr(torch, config.dtype), arena)
        quant = choose_method(config, weights, shard)
        model = family(LayerContext(config.model, shard, weights, quant, config.enable_expert_parallel))
        weights.load(
            cache_scale_factors(checkpoint, config.model) if checkpoint and config.kv_cache_dtype == "fp8" else {}
        )
        # Only rank 0 reads every tensor. The Transformers fallback reads its own, and reports for itself.
        if checkpoint and reads_all and shard.rank == 0 and not config.model.runs_on_transformers:
            report_unused(config.model, checkpoint.unread_names())
    if config.quantization or config.model.quantization:
        torch.cuda.empty_cache()  # torch still holds the float32 copies that the matrices passed through
    return model
