"""Builds one rank's part of a model and loads its weights, at start-up and again on waking."""

import contextlib
import functools
import logging
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar, cast

import torch

from vattn.kvmem.arena import Arena
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.cache_scales import cache_scale_factors
from vattn.workers.checkpoint.loaded import LoadedWeights
from vattn.workers.checkpoint.reader import open_checkpoint
from vattn.workers.checkpoint.unused import report_unused
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.context import Adapt, LayerContext
from vattn.workers.layers.quant.methods import choose_method
from vattn.workers.models.bert import Bert
from vattn.workers.shard import Shard
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.vision.model import VisionLanguageModel

log = logging.getLogger(__name__)

M = TypeVar("M")


class EmbeddingAndHead(Protocol):
    embedding: torch.Tensor

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class Model(Protocol):
    @property
    def vocabulary(self) -> EmbeddingAndHead: ...

    def forward(self, token_ids: torch.Tensor, attention: StepAttention) -> torch.Tensor: ...


@dataclass
class Findings:
    """What the first load has found by running the model. Waking runs nothing, as a peer may have failed to load."""

    gathers: list[bool] | None = None  # on the Transformers fallback: see `finish_loading`


@dataclass(frozen=True)
class LoadOptions:
    """For the model that a worker serves, as opposed to a drafter."""

    loaded: LoadedWeights = field(default_factory=LoadedWeights)  # the loader records the parameters here
    skipped: Collection[str] = ()  # tensors to leave unfilled, since an update will bring them
    adapt: Adapt | None = None
    is_inherited: bool = False  # The arena holds all the values already.
    findings: Findings = field(default_factory=Findings)


class FallbackModel(Model, Protocol):
    """A model of the Transformers fallback, which learns about the model's code by running it."""

    def finish_loading(self, gathers: list[bool] | None) -> list[bool]: ...

    def capture_problem(self) -> str | None: ...


def load_model(config: WorkerConfig, shard: Shard, arena: Arena | None, options: LoadOptions | None = None) -> Model:
    if config.model.runs_on_transformers:  # It goes by name, since it imports transformers.
        # Its code may give a linear layer other rows than the step's tokens, so it takes no adapters.
        options = replace(options or LoadOptions(), adapt=None)
        build = pkgutil.resolve_name("vattn.workers.fallback.model:TransformersModel")
        fallback: FallbackModel = load_weights(build, config, shard, arena, options)
        options.findings.gathers = fallback.finish_loading(options.findings.gathers)
        return fallback
    name = FAMILIES[config.model.architecture].model
    family: Callable[[LayerContext], Model] = pkgutil.resolve_name(f"vattn.workers.models.{name}")
    if config.model.vision:
        family = functools.partial(VisionLanguageModel, family)
    return load_weights(family, config, shard, arena, options)


def can_capture(config: WorkerConfig, shard: Shard, model: Model | None) -> bool:
    """Whether the model's forward pass may run in CUDA graphs. If not, it tells the user why."""
    problem = cast(FallbackModel, model).capture_problem() if config.model.runs_on_transformers else None
    if problem and shard.rank == 0:
        log.warning("%s runs without CUDA graphs, since %s.", config.model.name, problem)
    return not problem


def load_encoder(config: WorkerConfig, shard: Shard, arena: Arena | None, options: LoadOptions | None = None) -> Bert:
    return load_weights(Bert, config, shard, arena, options)


def load_weights(
    family: Callable[[LayerContext], M],
    config: WorkerConfig,
    shard: Shard,
    arena: Arena | None,
    options: LoadOptions | None = None,
    reads_all: bool = True,
) -> M:
    """If it `reads_all` of the checkpoint, any tensors that it leaves are reported."""
    options = options or LoadOptions()
    with contextlib.nullcontext() if config.load_format == "dummy" else open_checkpoint(config.model) as checkpoint:
        weights = Weights(checkpoint, getattr(torch, config.dtype), arena)
        weights.skipped, weights.is_inherited = options.skipped, options.is_inherited
        if not checkpoint and config.seed:
            weights.random.manual_seed(config.seed % 2**64)
        quant = choose_method(config, weights, shard)
        model = family(LayerContext(config.model, shard, weights, quant, config.enable_expert_parallel, options.adapt))
        declared = weights.load(
            cache_scale_factors(checkpoint, config.model) if checkpoint and config.kv_cache_dtype == "fp8" else {}
        )
        options.loaded.record(weights, declared)
        if checkpoint and shard.layers:
            checkpoint.excuse(*(f"model.layers.{n}." for n in range(config.model.layers) if n not in shard.layers))
        # Only rank 0 reads every tensor, and only if it fills them all.
        if checkpoint and reads_all and shard.rank == 0 and not (options.skipped or options.is_inherited):
            report_unused(config.model, checkpoint.unread_names())
    if config.quantization or config.model.quantization:
        torch.cuda.empty_cache()  # torch still holds the float32 copies that the matrices passed through
    return model
