"""Refuses, before anything loads, the update settings that a server's models cannot work with."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace

from vattn.runtime.config import EngineConfig, UpdateSettings
from vattn.runtime.errors import ConfigError

LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
NEEDS_GPU = "--weight-transfer-config needs a GPU. On a CPU, use LLM.update_weights in Python."


def checked_updates(settings: UpdateSettings, configs: Sequence[EngineConfig]) -> UpdateSettings:
    """vLLM's variable counts as the flag. It may be set for a whole machine, so it asks nothing of other servers."""
    takes_adapters = any(each.enable_lora for each in configs)
    if settings.allow_runtime_lora_updating and not takes_adapters:
        raise ConfigError("--allow-runtime-lora-updating needs --enable-lora.")
    if takes_adapters and os.environ.get(LORA_VARIABLE, "").strip().lower() in ("1", "true"):
        settings = replace(settings, allow_runtime_lora_updating=True)
    if settings.weight_transfer_config:
        _check_models_for_transfer(configs)
    return settings


def check_machine(settings: UpdateSettings, config: EngineConfig) -> None:
    """This is apart from the other checks, since --dry-run works on any machine."""
    if not (transfer := settings.weight_transfer_config):
        return
    import torch  # late, since the command line imports this module

    if config.executor_backend != "ray" and not torch.cuda.is_available():
        raise ConfigError(NEEDS_GPU)
    if transfer["backend"] == "nccl" and not importlib.util.find_spec("nccl"):
        raise ConfigError("The backend nccl of --weight-transfer-config needs NVIDIA's bindings: pip install nccl4py")


def _check_models_for_transfer(configs: Sequence[EngineConfig]) -> None:
    if len(configs) > 1:
        raise ConfigError(
            "--weight-transfer-config does not work with several models, since one that sleeps may read its checkpoint "
            "again. Give the model that is trained a server of its own."
        )
    if (config := configs[0]).device == "cpu":
        raise ConfigError(NEEDS_GPU)
    if config.read_model().quantization:
        raise ConfigError(
            f"--weight-transfer-config cannot update {config.model}, which is a quantised checkpoint. Start from an "
            "unquantised one, with --quantization fp8 if you like."
        )
