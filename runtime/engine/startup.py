"""From the user's settings to running workers, and the limits that their memory sets."""

import logging
from dataclasses import fields, replace
from typing import Any

import torch

from vattn.kvmem.ledger import Ledger
from vattn.kvmem.sizes import format_size
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.worker_config import WorkerConfig, WorkerInfo

log = logging.getLogger(__name__)


def check_fit(config: EngineConfig, model: ModelConfig) -> None:
    """What can be refused before any worker starts."""
    if config.max_model_len and config.max_model_len > model.max_positions:
        raise ConfigError(
            f"--max-model-len is {config.max_model_len}, but {config.model} has {model.max_positions} positions."
        )
    if config.dtype == "float16" and model.architecture.startswith("Gemma3"):
        raise ConfigError("Gemma 3's activations overflow float16; use --dtype bfloat16 or float32.")
    if model.general and (model.fp8 or config.quantization):
        raise ConfigError(f"{model.architecture} runs only unquantised. FP8 weights are for {', '.join(FAMILIES)}.")
    heads, kv_heads = model.heads, model.kv_heads
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if config.tensor_parallel_size not in sizes:
        raise ConfigError(
            f"--tensor-parallel-size {config.tensor_parallel_size} does not divide the model's {heads} heads and "
            f"{kv_heads} KV heads. The sizes that do are {', '.join(map(str, sizes))}."
        )


def local_device(config: EngineConfig) -> str:
    return config.device if config.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def with_worker_apart(config: EngineConfig) -> EngineConfig:
    """A GPU's worker gets a process of its own, so that it can be replaced, and shares no lock with the driver."""
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    if on_gpu and config.distributed_executor_backend == "auto" and config.tensor_parallel_size == 1:
        return replace(config, distributed_executor_backend="mp")
    return config


def worker_config(config: EngineConfig, model: ModelConfig, device: str) -> WorkerConfig:
    on_gpu = device != "cpu"
    natural = "float32" if not on_gpu else "float16" if model.dtype == "float16" else "bfloat16"
    seqs, tokens = config.step_limits(on_gpu)
    resolved: dict[str, Any] = {
        "model": model,
        "device": device,
        "dtype": natural if config.dtype == "auto" else config.dtype,
        "max_model_len": config.max_model_len or model.max_positions,
        "max_num_batched_tokens": tokens,
        "enforce_eager": config.enforce_eager or model.general,  # transformers' code may wait for the device
        "max_num_seqs": seqs,
    }
    same = {each.name: getattr(config, each.name) for each in fields(WorkerConfig)}
    return WorkerConfig(**same | resolved)


def open_ledger(config: EngineConfig, info: WorkerInfo) -> Ledger:
    return Ledger(
        info.geometry,
        info.ceiling,
        max_mappings=info.max_mappings,
        background_mapping=config.background_mapping,
        deferred_reclamation=config.deferred_reclamation,
        eager_allocation=config.eager_allocation,
    )


def context_limit(config: EngineConfig, wanted: int, ledger: Ledger) -> int:
    """One request of this length always fits the pool."""
    fits, geometry = ledger.longest_request, ledger.geometry
    if fits >= wanted:
        return wanted
    needed = max(wanted if config.max_model_len else 2, geometry.tile)
    if ledger.max_mappings * geometry.page_bytes < ledger.grant.ceiling:
        cause, cure = f"the {ledger.max_mappings} mappings that vm.max_map_count leaves", "--page-size"
    else:
        cause, cure = f"a KV cache of {format_size(ledger.grant.ceiling)}", "--kv-cache-memory"
    if config.max_model_len or fits < 2:
        raise ConfigError(
            f"A context of {needed} tokens needs {format_size(geometry.peak_bytes(needed))}, but there is room for "
            f"{fits} tokens in {cause}. Raise {cure}" + (" or lower --max-model-len." if fits >= 2 else ".")
        )
    log.warning(
        "The context limit is lowered from %d to %d tokens, to fit %s. %s raises it.", wanted, fits, cause, cure
    )
    return fits
