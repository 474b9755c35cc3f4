"""Builds a rank's slice of a model."""

import logging
import pkgutil
from typing import Protocol

import torch

from vattn.kvmem.arena import Arena
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.weights import open_weights
from vattn.workers.kernels.capabilities import has_fp8
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.worker_config import WorkerConfig

log = logging.getLogger(__name__)


class Ends(Protocol):
    embedding: torch.Tensor

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class Model(Protocol):
    @property
    def vocabulary(self) -> Ends: ...

    def forward(self, token_ids: torch.Tensor, attention: StepAttention) -> torch.Tensor: ...


def load_model(config: WorkerConfig, shard: Shard, arena: Arena | None) -> Model:
    name = "general:General" if config.model.general else FAMILIES[config.model.architecture].model
    family = pkgutil.resolve_name(f"vattn.workers.models.{name}")
    fp8 = _keeps_fp8(config, shard)
    with open_weights(config.model, config.load_format, getattr(torch, config.dtype), arena, fp8) as weights:
        if config.kv_cache_dtype == "fp8":
            weights.fold_cache_scales()
        model: Model = family(config.model, weights, shard)
    if config.quantization or config.model.fp8:
        torch.cuda.empty_cache()  # of the wide copies that each matrix passed through
    return model


def _keeps_fp8(config: WorkerConfig, shard: Shard) -> bool:
    """Whether the layers' matrices are held in FP8."""
    device, notice = torch.device(config.device), log.warning if shard.rank == 0 else log.debug
    if not (config.quantization or config.model.fp8):
        return False
    if has_fp8(device) and config.dtype != "float32":
        return True
    if config.quantization and device.type == "cpu":
        notice("A CPU has no FP8, so --quantization fp8 is emulated. It shows what the rounding does, but is slow.")
        return True
    cause = "FP8 matmuls need --dtype bfloat16 or float16" if has_fp8(device) else f"{device} has no FP8"
    if not config.model.fp8:
        raise ConfigError(f"--quantization fp8 cannot run: {cause}. It takes a GPU of compute capability 8.9 or more.")
    notice("The FP8 weights of %s are widened to %s, since %s.", config.model.name, config.dtype, cause)
    return False
