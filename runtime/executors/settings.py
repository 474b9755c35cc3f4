"""Resolves the settings that depend on the device, and gives the workers theirs."""

from dataclasses import fields, replace
from typing import Any

import torch

from vattn.runtime.config import EngineConfig
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.worker_config import WorkerConfig


def local_device(config: EngineConfig) -> str:
    return config.device if config.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def with_worker_process(config: EngineConfig) -> EngineConfig:
    """Give a GPU's worker a process of its own, so that it can be replaced and does not share the driver's GIL."""
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    if on_gpu and config.distributed_executor_backend == "auto" and config.tensor_parallel_size == 1:
        return replace(config, distributed_executor_backend="mp")
    return config


def worker_config(config: EngineConfig, model: ModelConfig, device: str) -> WorkerConfig:
    on_gpu = device != "cpu"
    auto_dtype = "float32" if not on_gpu else "float16" if model.dtype == "float16" else "bfloat16"
    seqs, tokens = config.step_limits(on_gpu)
    resolved: dict[str, Any] = {
        "model": model,
        "device": device,
        "dtype": auto_dtype if config.dtype == "auto" else config.dtype,
        "max_model_len": config.max_model_len or model.max_positions,
        "max_num_batched_tokens": tokens,
        "enforce_eager": config.enforce_eager or model.general,  # transformers' code may synchronise with the device
        "max_num_seqs": seqs,
    }
    same = {each.name: getattr(config, each.name) for each in fields(WorkerConfig)}
    return WorkerConfig(**same | resolved)
