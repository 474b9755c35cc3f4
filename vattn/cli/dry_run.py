"""`vattn serve --dry-run`: what a server would start with, worked out from the model's small files alone."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from vattn.kvmem.sizes import format_size
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import check_settings_for_model
from vattn.runtime.errors import ConfigError
from vattn.runtime.executors.settings import worker_config
from vattn.runtime.frontend.sampling_defaults import log_unused_recommendations, read_sampling_defaults
from vattn.runtime.multimodel.budgets import Footprint, awake_budgets, footprint_of, host_budget
from vattn.runtime.multimodel.estimates import cache_sizes, weight_bytes
from vattn.runtime.multimodel.settings import ModelSpec, SharingSettings, naming_model
from vattn.runtime.text.tokenizer import load_tokenizer
from vattn.runtime.vllm_settings import flag_spelling
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.pipeline.stages import split_layers
from vattn.workers.spec.worker_config import DEFAULT_GPU_SHARE, SPARE_GPU_BYTES, WorkerConfig

Rows = Iterator[tuple[str, str]]
Sections = dict[str, list[tuple[str, str]]]  # The rows under each title.


def report(config: EngineConfig, server_settings: Mapping[str, Any]) -> str:
    """It raises the errors that a start would raise before it loads weights. `server_settings` are only printed."""
    return _laid_out(_sections(config, _planned_worker(config), server_settings))


def report_of_several(specs: Sequence[ModelSpec], sharing: SharingSettings, server_settings: Mapping[str, Any]) -> str:
    """The same for several models, with how they share memory at the end."""
    sections, footprints = {"Server": _setting_rows({**server_settings, **vars(sharing)})}, []
    for config, names in specs:
        with naming_model(names[0]):
            worker = _planned_worker(config)
            footprints.append(footprint_of(names[0], config, worker))
            own = _sections(config, worker, {"served_model_name": names})
        sections |= {f"{names[0]}: {title}": rows for title, rows in own.items()}
    return _laid_out(sections | {"Sharing": [*_sharing_rows(footprints, sharing)]})


def _planned_worker(config: EngineConfig) -> WorkerConfig:
    """The plan is for a GPU even on a machine without one, unless the user asks for a CPU."""
    model = config.read_model()
    check_settings_for_model(config, model)
    return worker_config(config, model, "cpu" if config.device == "cpu" else "cuda")


def _sections(config: EngineConfig, worker: WorkerConfig, more_settings: Mapping[str, Any]) -> Sections:
    resolved = {name: getattr(worker, name) for name in ("dtype", "max_num_seqs", "max_num_batched_tokens")}
    settings = {name: value for name, value in vars(config).items() if name != "model"} | resolved
    workers = f"each of {config.num_workers} workers" if config.num_workers > 1 else "one worker"
    return {
        "Settings": _setting_rows({**more_settings, **settings}),
        "Model": [*_model_rows(config, worker.model)],
        f"Memory of {workers} on a {'CPU' if worker.device == 'cpu' else 'GPU'}": [*_memory_rows(config, worker)],
        "Formats": [*_format_rows(config)],
    }


def _setting_rows(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(flag_spelling(name), _shown(value)) for name, value in settings.items()]


def _sharing_rows(footprints: Sequence[Footprint], sharing: SharingSettings) -> Rows:
    budgets = awake_budgets(footprints, sharing)
    for device in sorted({device for each in footprints for device in each.devices}):
        weights = sorted(each.weight_bytes for each in footprints if device in each.devices)
        yield f"weights on {device}", f"about {format_size(sum(weights))}, of {len(weights)} of the models"
        if (budget := budgets.get(device)) is None:
            known = "all, with no limit" if device == "cpu" else "depends on the GPU's size; see --max-awake-weights"
            yield f"awake on {device}", known
            continue
        fewest, most = (max(sum(total <= budget for total in accumulate(each)), 1) for each in (weights[::-1], weights))
        count = f"{fewest} to {most}" if fewest < most else most
        yield f"awake on {device}", f"{count} at a time, in {format_size(budget)}"
    copies = format_size(sum(each.copy_bytes for each in footprints))
    yield "host memory for weights", f"at most {format_size(host_budget(sharing))}; a copy of all takes about {copies}"


def _laid_out(sections: Sections) -> str:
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
    weights, description = weight_bytes(worker, config.workers_per_engine)
    if config.pipeline_parallel_size > 1:
        stages = split_layers(model.layers, config.pipeline_parallel_size)
        yield "layers of the stages", ", ".join(str(len(layers)) for layers in stages)
        description += "; this is the mean over the stages"
    yield "weights", f"about {format_size(weights)}, of {description}"
    if (speculation := worker.speculative_config) and speculation.model:
        yield "drafter", "counted in the cache below, but not in the weights"

    if model.encoder:
        yield "cache of a token", "none, since the model is an encoder"
        return
    token_bytes, state_bytes, request_bytes = cache_sizes(worker, config.tensor_parallel_size)
    yield "cache of a token", format_size(token_bytes)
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
        share, needed = config.gpu_memory_utilization or DEFAULT_GPU_SHARE, weights + request_bytes
        usable, gpu_bytes = f"{share:g} of the GPU's memory", needed / share
        if not config.gpu_memory_utilization and config.workers_per_engine == 1:
            usable += f" (all but {format_size(SPARE_GPU_BYTES)} of a large one)"
            gpu_bytes = min(gpu_bytes, needed + SPARE_GPU_BYTES)
        yield "cache ceiling", f"{usable}, less the weights and the activations"
        yield "GPU for the longest request", f"more than {format_size(gpu_bytes)}"


def _format_rows(config: EngineConfig) -> Rows:
    tokenizer = load_tokenizer(config)
    if tokenizer is None:
        yield "tokenizer", "none, so prompts must be token ids"
    else:
        yield from tokenizer.chat_template.describe().items()
