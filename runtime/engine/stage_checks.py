"""Refuses the models and settings that do not work with several pipeline stages."""

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError
from vattn.workers.spec.model_config import ModelConfig


def check_stages(config: EngineConfig, model: ModelConfig) -> None:
    flag = f"--pipeline-parallel-size {config.pipeline_parallel_size}"
    if reason := _why_it_cannot_be_split(model):
        raise ConfigError(f"{config.model} {reason}, so it cannot run with {flag}. Use --tensor-parallel-size instead.")
    if config.pipeline_parallel_size > model.layers:
        raise ConfigError(f"{flag} is more than the layers of {config.model}. Lower it to {model.layers} or less.")
    if config.keep_memory_on_restart:
        raise ConfigError(
            f"--keep-memory-on-restart does not work with {flag}. Leave it out, or split the model by "
            "--tensor-parallel-size alone."
        )
    if model.vision:
        raise ConfigError(
            f"{config.model} takes images, which do not work with {flag}. Add --language-model-only, or split the "
            "model by --tensor-parallel-size alone."
        )


def _why_it_cannot_be_split(model: ModelConfig) -> str | None:
    if model.encoder:
        return "is an encoder"
    if model.runs_on_transformers:
        return "runs on transformers' code"
    if model.shared_layers:
        return "has layers that read the cache of earlier ones"
    if model.settings.get("hidden_size_per_layer_input"):
        return "gives each layer an embedding of its own"
    return None
