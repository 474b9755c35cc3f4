"""Resolves the settings that depend on the device, and gives the workers theirs."""

import logging
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from vattn.runtime.config import EngineConfig
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.worker_config import WorkerConfig

log = logging.getLogger(__name__)

DEVICE_FILES = Path("/dev")


def local_device(config: EngineConfig) -> str:
    if config.device != "auto":
        return config.device
    if torch.cuda.is_available():
        return "cuda"
    if any(DEVICE_FILES.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as cause:  # a CPU build of torch, or a driver that is too old for it
            log.warning(
                "This machine has an NVIDIA GPU, but torch cannot use it, so the model runs on the CPU. "
                "--device cpu hides this message. The cause: %s",
                cause,
            )
    return "cpu"


def with_worker_process(config: EngineConfig) -> EngineConfig:
    """Give a GPU's worker a process of its own, so that it can be replaced and does not share the driver's GIL."""
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    if on_gpu and config.distributed_executor_backend == "auto" and config.num_workers == 1:
        return replace(config, distributed_executor_backend="mp")
    return config


def advice_for_gpus(config: EngineConfig, gpus: int) -> str:
    """What to change, if there are only so many GPUs."""
    sizes = range(1, config.data_parallel_size)
    workers = {size: size * config.workers_per_engine for size in sizes}
    each = config.ranks_per_gpu
    if fitting := [size for size, count in workers.items() if count <= gpus * each and count % each == 0]:
        return f"Lower --data-parallel-size to {fitting[-1]}"
    stages = " or --pipeline-parallel-size" if config.pipeline_parallel_size > 1 else ""
    return f"Lower --tensor-parallel-size{stages}" + (" and --data-parallel-size" if sizes else "")


def worker_config(config: EngineConfig, model: ModelConfig, device: str, is_replacement: bool = False) -> WorkerConfig:
    on_gpu = device != "cpu"
    # AWQ and GPTQ checkpoints usually say float16, whatever the model was trained in.
    is_float16 = model.dtype == "float16" and not model.overflows_float16
    auto_dtype = "float32" if not on_gpu else "float16" if is_float16 else "bfloat16"
    seqs, tokens = config.step_limits(on_gpu, model)
    max_model_len = config.max_model_len or model.default_max_model_len
    if model.encoder:
        tokens = max(tokens, max_model_len)  # It computes a prompt in one step.
        if on_gpu and model.dtype != "bfloat16":  # Most are stored in float32, to which float16 is the closer.
            auto_dtype = "float16"
    resolved: dict[str, Any] = {
        "model": model,
        "is_replacement": is_replacement,
        "device": device,
        "dtype": auto_dtype if config.dtype == "auto" else config.dtype,
        "max_model_len": max_model_len,
        "max_num_batched_tokens": tokens,
        "max_num_seqs": seqs,
        "speculative_config": config.read_speculation(model),
        "kv_offloading_size": config.kv_offloading_size if model.can_skip_prefix else None,
    }
    same = {each.name: getattr(config, each.name) for each in fields(WorkerConfig) if each.name not in resolved}
    return WorkerConfig(**same, **resolved)
