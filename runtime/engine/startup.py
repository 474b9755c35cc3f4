"""Checks the user's settings against the model, works out the limits that memory sets, and reports a start's times."""

import logging
from collections.abc import Mapping

from vattn.kvmem.ledger import Ledger
from vattn.kvmem.sizes import format_size
from vattn.runtime.cache.recycling import RecyclingLedger, can_recycle
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.stage_checks import check_stages
from vattn.runtime.errors import ConfigError
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.speculation.config import Speculation
from vattn.workers.spec.worker_config import WorkerInfo

log = logging.getLogger(__name__)


def check_settings_for_model(config: EngineConfig, model: ModelConfig) -> None:
    """Refuse settings that cannot work with this model, before any worker starts."""
    if config.max_model_len and config.max_model_len > model.max_positions:
        raise ConfigError(
            f"--max-model-len is {config.max_model_len}, but {config.model} has {model.max_positions} positions."
        )
    if config.pipeline_parallel_size > 1:
        check_stages(config, model)
    if model.encoder:
        _check_settings_for_encoder(config, model)
    _check_quantization(config, model)
    _check_layers(config, model, "model")
    if config.enable_expert_parallel:
        _check_expert_parallel(config, model)
    _warn_of_long_rope(config, model)
    if speculation := config.read_speculation(model):
        _check_speculation(config, speculation)


def _check_expert_parallel(config: EngineConfig, model: ModelConfig) -> None:
    """As in vLLM, a model without experts is refused, and with one rank the flag changes nothing."""
    if not model.moe:
        reason = "runs on transformers' code" if model.runs_on_transformers else "has no experts"
        raise ConfigError(
            f"{config.model} {reason}, so the ranks cannot hold whole experts. Leave out --enable-expert-parallel; "
            "--tensor-parallel-size works without it."
        )
    if config.data_parallel_size > 1:
        log.warning(
            "Each replica holds all the experts: unlike in vLLM, --enable-expert-parallel spreads them over the "
            "ranks of --tensor-parallel-size only, and not over those of --data-parallel-size."
        )


def _check_speculation(config: EngineConfig, speculation: Speculation) -> None:
    if speculation.model:
        _check_layers(config, speculation.model, "drafter")
    if speculation.synthetic_length:
        log.warning("Drafts are accepted at a synthetic rate, whatever they are. The generated text is meaningless.")


def _check_layers(config: EngineConfig, model: ModelConfig, role: str) -> None:
    """A drafter has the model's dtype, cache and ranks, so these checks are for both."""
    if config.dtype == "float16" and model.overflows_float16:
        raise ConfigError("Gemma's activations can overflow float16; use --dtype bfloat16 or float32.")
    if model.latent and config.kv_cache_dtype == "fp8":
        raise ConfigError(f"{model.name} has latent attention, which has no FP8 cache. Leave out --kv-cache-dtype.")
    heads, kv_counts = model.heads, sorted({model.kv_heads, *model.full_heads[:1]})
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and all(kv % n == 0 or n % kv == 0 for kv in kv_counts)]
    kv_heads = " or ".join(map(str, kv_counts))
    counts = f"{heads} heads and {kv_heads} KV heads"
    if delta := model.delta:
        sizes = [n for n in sizes if delta.key_heads % n == 0]
        counts = f"{heads} heads, {kv_heads} KV heads and {delta.key_heads} linear key heads"
    if config.tensor_parallel_size not in sizes:
        raise ConfigError(
            f"--tensor-parallel-size {config.tensor_parallel_size} does not divide the {role}'s {counts}. "
            f"The sizes that do are {', '.join(map(str, sizes))}."
        )


def _warn_of_long_rope(config: EngineConfig, model: ModelConfig) -> None:
    """Unless the user chose the context limit, and with it the frequencies."""
    rope = next((each for each in model.ropes if each["rope_type"] == "longrope"), None)
    if rope and not config.max_model_len and model.default_max_model_len > rope["original_max_position_embeddings"]:
        log.warning(
            "%s uses longrope's frequencies for long contexts in every request, so its output for short ones differs "
            "from transformers'. --max-model-len %d selects those for short contexts.",
            config.model,
            rope["original_max_position_embeddings"],
        )


def _check_settings_for_encoder(config: EngineConfig, model: ModelConfig) -> None:
    if config.quantization:
        raise ConfigError(f"{config.model} is an encoder, and encoders run only unquantised. Leave out --quantization.")
    length = config.max_model_len or model.default_max_model_len
    if (config.max_num_batched_tokens or length) < length:
        raise ConfigError(
            f"An encoder computes a prompt in one step, so --max-num-batched-tokens ({config.max_num_batched_tokens}) "
            f"must be at least --max-model-len ({length})."
        )


def _check_quantization(config: EngineConfig, model: ModelConfig) -> None:
    """As in vLLM, --quantization must agree with the checkpoint. Only FP8 can be applied to an unquantised one."""
    asked, stored = config.quantization, model.quantization
    if stored and asked not in (None, stored.method, stored.format):
        raise ConfigError(
            f"--quantization is {asked}, but {config.model} is quantised with {stored.method} to {stored.format}. "
            "Leave the flag out, since a quantised checkpoint needs none."
        )
    if not stored and asked not in (None, "fp8"):
        raise ConfigError(
            f"--quantization is {asked}, but {config.model} is not quantised. Give a checkpoint in that format, or "
            "use --quantization fp8, which quantises the weights as they load."
        )


def open_ledger(config: EngineConfig, model: ModelConfig, info: WorkerInfo) -> Ledger:
    """A pooling model recycles its slots, unless offloading is on, which asks for every prompt to be kept."""
    recycles = model.pooling and config.deferred_reclamation and not info.host_blocks and can_recycle(info.geometry)
    return (RecyclingLedger if recycles else Ledger)(
        info.geometry,
        info.ceiling,
        max_mappings=info.max_mappings,
        background_mapping=config.background_mapping,
        deferred_reclamation=config.deferred_reclamation,
        eager_allocation=config.eager_allocation,
    )


def context_limit(config: EngineConfig, wanted: int, ledger: Ledger) -> int:
    """The longest context that the engine accepts. One request of this length always fits the pool."""
    fits, geometry = ledger.longest_request, ledger.geometry
    if fits >= wanted:
        return wanted
    needed = max(wanted if config.max_model_len else 2, geometry.tile)
    if ledger.max_mappings * geometry.page_bytes < ledger.grant.ceiling:
        cause, flag = f"the {ledger.max_mappings} mappings that vm.max_map_count leaves", "--page-size"
    else:
        cause, flag = f"a KV cache of {format_size(ledger.grant.ceiling)}", "--kv-cache-memory"
    if config.max_model_len or fits < 2:
        size = format_size(geometry.peak_bytes(needed))
        if geometry.state_bytes:
            size += f", of which {format_size(geometry.state_bytes)} is its recurrent state"
        raise ConfigError(
            f"A context of {needed} tokens needs {size}, but there is room for {fits} tokens in {cause}. "
            f"Raise {flag}" + (" or lower --max-model-len." if fits >= 2 else ".")
        )
    log.warning(
        "The context limit is lowered from %d to %d tokens, to fit %s. %s raises it.", wanted, fits, cause, flag
    )
    return fits


def describe_start(seconds: Mapping[str, float], info: WorkerInfo) -> str:
    """`seconds` has the driver's phases."""

    def phases(seconds: Mapping[str, float]) -> str:
        each = ", ".join(f"{phase} {value:.1f}" for phase, value in seconds.items())
        return f"{sum(seconds.values()):.1f} s ({each})"

    weights = format_size(info.weight_bytes)
    return f"The engine took {phases(seconds)}. A worker with {weights} of weights took {phases(info.start_seconds)}."
