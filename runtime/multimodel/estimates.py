"""The memory that a model will need, worked out from its config alone. `--dry-run` prints these figures too."""

from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from vattn.kvmem.spec import CacheSpec, StateSpec
from vattn.runtime.errors import ConfigError
from vattn.workers.spec.cache_spec import ELEMENT_BYTES, cache_specs
from vattn.workers.spec.errors import one_line
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.files import in_plain_utf8
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.quantization import Quantization
from vattn.workers.spec.remote_code import locate_code
from vattn.workers.spec.worker_config import WorkerConfig


class CacheSizes(NamedTuple):
    """In bytes, on one worker."""

    token: int
    state: int  # Of one request's recurrent layers.
    longest_request: int


def cache_sizes(worker: WorkerConfig, ranks: int) -> CacheSizes:
    if worker.model.encoder:
        return CacheSizes(0, 0, 0)
    layers = cache_specs(worker, ranks)
    specs = [spec for spec in layers if isinstance(spec, CacheSpec)]
    state = sum(sum(spec.tensor_bytes) for spec in layers if isinstance(spec, StateSpec))
    longest = state + sum((spec.window or worker.max_model_len) * spec.token_bytes for spec in specs)
    return CacheSizes(sum(spec.token_bytes for spec in specs), state, longest)


def weight_bytes(worker: WorkerConfig, ranks: int) -> tuple[int, str]:
    """One worker's share of the weights, and a description of them all."""
    model, unquantized = worker.model, 8 * ELEMENT_BYTES[worker.dtype]
    quantization = model.quantization or (Quantization("fp8") if worker.quantization else None)
    if (worker.device == "cpu" or worker.dtype == "float32") and worker.quantization != "fp8":
        quantization = None  # a quantised checkpoint is widened
    count, bits = 0, 0.0
    for name, parameter in _parameters(model):
        is_matrix = parameter.dim() > 1 and len(parameter) != model.vocab_size  # and so not the embedding or the head
        count += parameter.numel()
        bits += parameter.numel() * ((is_matrix and quantization and quantization.bits_in_memory(name)) or unquantized)
    kind = f"{quantization.format.upper()} and {worker.dtype}" if quantization else worker.dtype
    shares = 1 if model.runs_on_transformers else ranks  # The Transformers fallback may split few weights, or none.
    return int(bits / 8) // shares, f"{count:,} parameters in {kind}"


def _parameters(model: ModelConfig) -> list[tuple[str, torch.Tensor]]:
    """With their names. No weight is allocated."""
    raw = model.config_json or {}
    if model.architecture in FAMILIES and str(raw.get("model_type")) not in CONFIG_MAPPING:
        raw = raw | {"model_type": FAMILIES[model.architecture].model_type}  # Kimi K2 is DeepSeek V3 by another name.
    with in_plain_utf8(locate_code(model.name, model.revision, model.remote_code), raw) as folder:
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=model.remote_code)
            auto: Any = AutoModelForImageTextToText
            if not model.vision:
                config = config.get_text_config()
                # transformers has Qwen3-VL's text model only without its head.
                auto = AutoModel if model.pooling or config.model_type.startswith("qwen3_vl") else AutoModelForCausalLM
            with torch.device("meta"):
                network = auto.from_config(config, trust_remote_code=model.remote_code)
        except Exception as error:  # transformers raises many kinds.
            raise ConfigError(f"transformers could not build {model.name}: {one_line(error)}") from error
    return list(network.named_parameters())
