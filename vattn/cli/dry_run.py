"""`vattn serve --dry-run`: what a server would start with, worked out from the model's small files alone."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from vattn.kvmem.sizes import format_size
from vattn.kvmem.spec import CacheSpec, StateSpec
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import check_settings_for_model
from vattn.runtime.errors import ConfigError
from vattn.runtime.executors.settings import worker_config
from vattn.runtime.frontend.sampling_defaults import log_unused_recommendations, read_sampling_defaults
from vattn.runtime.text.tokenizer import load_tokenizer
from vattn.runtime.vllm_settings import flag_spelling
from vattn.workers.spec.cache_spec import ELEMENT_BYTES, cache_specs
from vattn.workers.spec.errors import one_line
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.files import in_plain_utf8
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.quantization import Quantization
from vattn.workers.spec.remote_code import locate_code
from vattn.workers.spec.worker_config import WorkerConfig

Rows = Iterator[tuple[str, str]]


def report(config: EngineConfig, server_settings: Mapping[str, Any]) -> str:
    """It raises the errors that a start would raise before it loads weights. `server_settings` are only printed."""
    model = config.read_model()
    check_settings_for_model(config, model)
    # The plan is for a GPU even on a machine without one, unless the user asks for a CPU.
    worker = worker_config(config, model, "cpu" if config.device == "cpu" else "cuda")
    resolved = {name: getattr(worker, name) for name in ("dtype", "max_num_seqs", "max_num_batched_tokens")}
    settings = {name: value for name, value in vars(config).items() if name != "model"} | resolved
    workers = f"each of {config.num_workers} workers" if config.num_workers > 1 else "one worker"
    sections = {
        "Settings": [(flag_spelling(name), _shown(value)) for name, value in {**server_settings, **settings}.items()],
        "Model": [*_model_rows(config, model)],
        f"Memory of {workers} on a {'CPU' if worker.device == 'cpu' else 'GPU'}": [*_memory_rows(config, worker)],
        "Formats": [*_format_rows(config)],
    }
    width = max(len(name) for rows in sections.values() for name, _ in rows)
    return "\n\n".join(
        "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in rows)]) for title, rows in sections.items()
    )


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, str | Path) and str(value).isprintable():
        return str(value)
    return "-" if value is None else json.dumps(value, default=str, ensure_ascii=False)


def _model_rows(config: EngineConfig, model: ModelConfig) -> Rows:
    yield "name", config.model
    yield "architecture", model.architecture + (", run by transformers' code" if model.runs_on_transformers else "")
    cached = f"{model.kv_heads} KV heads of {model.head_dim}"
    if model.latent:
        cached = f"a latent vector of {model.latent.kv_rank} + {model.head_dim}"
    elif model.full_heads:
        cached += ", and {} of {} without a window".format(*model.full_heads)
    yield "shape", f"{model.layers} layers, {model.heads} heads, {cached}"
    if delta := model.delta:
        heads = f"{delta.value_heads} heads of {delta.key_dim} by {delta.value_dim}"
        yield "Gated DeltaNet", f"in {len(delta.layers)} of the layers, with {heads}"
    yield "positions", f"{model.max_positions:,}"
    if model.vision:
        yield "images", f"up to {model.vision.max_images} in a prompt"
    if pooling := model.pooling:
        gives = "a score for a pair of texts" if pooling.is_cross_encoder else f"{pooling.dimensions} dimensions"
        yield "pooling", f"{pooling.pooling_type}, giving {gives}"
        return
    log_unused_recommendations(config, model)
    defaults = read_sampling_defaults(config, model)
    values = defaults.fields | {"max_tokens": defaults.max_tokens}
    yield "sampling defaults", ", ".join(f"{k}={v}" for k, v in values.items() if v is not None) or "OpenAI's"


def _memory_rows(config: EngineConfig, worker: WorkerConfig) -> Rows:
    model, context = worker.model, worker.max_model_len
    weights, description = _weight_bytes(worker)
    if not model.runs_on_transformers:  # The Transformers fallback may split few of its weights, or none.
        weights //= config.tensor_parallel_size
    yield "weights", f"about {format_size(weights)}, of {description}"
    if (speculation := worker.speculative_config) and speculation.model:
        yield "drafter", "counted in the cache below, but not in the weights"

    if model.encoder:
        yield "cache of a token", "none, since the model is an encoder"
        return
    layers = cache_specs(worker, config.tensor_parallel_size)
    specs = [spec for spec in layers if isinstance(spec, CacheSpec)]
    state_bytes = sum(sum(spec.tensor_bytes) for spec in layers if isinstance(spec, StateSpec))
    request_bytes = state_bytes + sum((spec.window or context) * spec.token_bytes for spec in specs)
    yield "cache of a token", format_size(token_bytes := sum(spec.token_bytes for spec in specs))
    if state_bytes:
        yield "state of a request", f"{format_size(state_bytes)}, as much as {state_bytes // token_bytes:,} tokens"
    yield "cache of the longest request", f"at least {format_size(request_bytes)}, for {context:,} tokens"

    if ceiling := worker.kv_cache_memory:
        yield "cache ceiling", f"{format_size(ceiling)}, or {ceiling // token_bytes:,} tokens"
        if request_bytes > ceiling and config.max_model_len:
            raise ConfigError(
                f"A context of {context} tokens needs {format_size(request_bytes)}, but the KV cache has "
                f"{format_size(ceiling)}. Raise --kv-cache-memory or lower --max-model-len."
            )
        if request_bytes > ceiling:
            yield "context", "will be lowered to fit the cache"
    elif worker.device == "cpu":
        yield "cache ceiling", "a quarter of the RAM"
    else:
        share = config.gpu_memory_utilization
        yield "cache ceiling", f"{share:g} of the GPU's memory, less the weights and the activations"
        yield "GPU for the longest request", f"more than {format_size((weights + request_bytes) / share)}"


def _weight_bytes(worker: WorkerConfig) -> tuple[int, str]:
    """Of all ranks together, and what they hold."""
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
    return int(bits / 8), f"{count:,} parameters in {kind}"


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


def _format_rows(config: EngineConfig) -> Rows:
    tokenizer = load_tokenizer(config)
    if tokenizer is None:
        yield "tokenizer", "none, so prompts must be token ids"
    else:
        yield from tokenizer.chat_template.describe().items()
