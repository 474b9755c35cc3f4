"""The application's arguments: the engine's settings, and a few of its own. A command line gives them all as text."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from vattn.runtime import setting_values as parse
from vattn.runtime.api.common.auth import ApiKeys
from vattn.runtime.api.common.listening import find_api_keys
from vattn.runtime.config import EngineConfig, HttpSettings, ServerLimits, UpdateSettings, parse_settings, setting
from vattn.runtime.errors import ConfigError
from vattn.runtime.multimodel.settings import ModelSpec, SharingSettings, check_entries, entries_of, gpus_of, read_specs
from vattn.runtime.vllm_settings import from_json_or_text, translate


@dataclass(frozen=True)
class PrefillSettings:
    """Prefill apart from decode."""

    num_prefill_replicas: int = setting(0, parse.number(int, 0), "Replicas that only compute long prompts.")
    min_remote_prefill_tokens: int = setting(
        1024, parse.token_count, "A prompt with fewer uncached tokens is computed where it decodes."
    )
    kv_transfer_timeout: float = setting(
        60, parse.seconds, "Seconds without any of a prompt's cache arriving, after which it is computed instead."
    )

    def __post_init__(self) -> None:
        parse_settings(self)


PREFILL_ARGUMENTS = [each.name for each in fields(PrefillSettings)]
OWN_ARGUMENTS = (
    *PREFILL_ARGUMENTS,
    "api_key",
    "models",
    "served_model_name",
    "num_replicas",
    "min_replicas",
    "max_replicas",
    "target_ongoing_requests",
)
LIMIT_ARGUMENTS = [each.name for each in fields(ServerLimits)]
HTTP_ARGUMENTS = [each.name for each in fields(HttpSettings)]
ACCESS_LOG_ARGUMENTS = ("disable_uvicorn_access_log", "disable_access_log_for_endpoints", "uvicorn_log_level")
SHARING_ARGUMENTS = [each.name for each in fields(SharingSettings)]
SERVER_ARGUMENTS = [*OWN_ARGUMENTS, *LIMIT_ARGUMENTS, *HTTP_ARGUMENTS, *SHARING_ARGUMENTS]
ENGINE_ARGUMENTS = [each.name for each in fields(EngineConfig)]
# The default shutdown_timeout. It is long because the autoscaler stops replicas that are in use, and nothing waits for
# them to end.
SHUTDOWN_SECONDS = 300
# The autoscaler's default target. It is far below a GPU's max_num_seqs, because the KV cache usually fills up first.
TARGET_ONGOING_REQUESTS = 64


class SeveralModels(NamedTuple):
    """Every replica serves all of them."""

    specs: list[ModelSpec]
    sharing: SharingSettings

    @property
    def num_gpus(self) -> int:
        """The GPUs that a replica reserves, and that its models' workers share."""
        on_gpus = (each.config for each in self.specs if each.config.device != "cpu")
        return max((gpus_of(config)[-1] + 1 for config in on_gpus), default=0)


@dataclass(frozen=True)
class Settings:
    engine: dict[str, Any]  # the keywords of `AsyncLLM`, for the first model
    model_names: list[str]  # the first model's
    api_keys: ApiKeys
    http: HttpSettings
    limits: ServerLimits
    max_num_seqs: int  # the number of requests that one replica runs at once
    min_replicas: int
    max_replicas: int
    target_ongoing_requests: int
    several: SeveralModels | None  # None with one model
    prefill: PrefillSettings

    @property
    def max_waiting_requests(self) -> int:
        """Each model has a queue of its own."""
        return self.limits.max_waiting_requests * (len(self.several.specs) if self.several else 1)


def read_settings(arguments: Mapping[str, Any]) -> Settings:
    remaining = {name.replace("-", "_"): value for name, value in arguments.items()}
    if not remaining.get("model") and "models" not in remaining:
        raise ConfigError("The argument model is required: serve run vattn.deploy.serve:build model=MODEL")
    for name in remaining.keys() & {each.name for each in fields(UpdateSettings)}:
        raise ConfigError(
            f"Cannot use {name}: a replica that Serve starts later would lack the new adapters or weights. "
            "Use `vattn serve`, with --data-parallel-size for replicas."
        )
    remaining = translate(remaining, [*SERVER_ARGUMENTS, *ENGINE_ARGUMENTS])
    api_keys = find_api_keys(_as_texts(remaining.pop("api_key") or "") if "api_key" in remaining else None)
    for name in remaining.keys() & ACCESS_LOG_ARGUMENTS:
        raise ConfigError(f"Cannot use {name}: Ray Serve writes its own access log. See its logging_config.")
    remaining["disable_uvicorn_access_log"] = True
    http = HttpSettings(**{name: remaining.pop(name) for name in HTTP_ARGUMENTS if name in remaining})
    if http.root_path:
        raise ConfigError("Cannot use root_path: Ray Serve has its own, as route_prefix and in http_options.")
    entries = _take_entries(remaining)
    sharing = SharingSettings(**{name: remaining.pop(name) for name in SHARING_ARGUMENTS if name in remaining})
    minimum, maximum = _take_replica_range(remaining)
    prefill = _take_prefill_settings(remaining)
    target = _take_count(remaining, "target_ongoing_requests", 1)
    remaining.setdefault("shutdown_timeout", SHUTDOWN_SECONDS)
    limits = ServerLimits(**{name: remaining.pop(name) for name in LIMIT_ARGUMENTS if name in remaining})
    for name in remaining.keys() - ENGINE_ARGUMENTS:
        if near := difflib.get_close_matches(name, [*OWN_ARGUMENTS, *LIMIT_ARGUMENTS, *SHARING_ARGUMENTS], 1, 0.8):
            raise ConfigError(f"There is no argument {name!r}. Did you mean {near[0]}?")

    specs = read_specs(entries, remaining)
    several = SeveralModels(specs, sharing) if len(specs) > 1 else None
    if several and any(each.config.device == "auto" for each in specs):
        raise ConfigError(
            "With several models, give device=cuda or device=cpu. A replica reserves its GPUs in advance."
        )
    config, model_names = specs[0]
    if prefill.num_prefill_replicas and several:
        raise ConfigError("num_prefill_replicas works with one model. Give each model an application of its own.")
    if prefill.num_prefill_replicas and config.data_parallel_size > 1:
        raise ConfigError("num_prefill_replicas does not work with data_parallel_size. Use num_replicas in its place.")
    engine = {each.name: getattr(config, each.name) for each in fields(config)}
    if config.distributed_executor_backend == "auto":
        engine["distributed_executor_backend"] = "ray"  # so that Ray accounts for the workers' resources
    # device=auto is resolved only when a replica starts, so it counts as a GPU here.
    max_num_seqs = sum(each.config.step_limits(on_gpu=each.config.device != "cpu")[0] for each in specs)
    target = target or min(TARGET_ONGOING_REQUESTS, (max_num_seqs + 1) // 2)
    scaling = minimum, maximum, target
    return Settings(engine, model_names, api_keys, http, limits, max_num_seqs, *scaling, several, prefill)


def check_model_for_prefill(settings: Settings) -> None:
    if (config := EngineConfig(**settings.engine)).read_model().pooling:
        raise ConfigError(
            f"{config.model} is a pooling model, which never decodes. Use num_replicas in place of "
            "num_prefill_replicas."
        )


def _take_prefill_settings(remaining: dict[str, Any]) -> PrefillSettings:
    given = {name: remaining.pop(name) for name in PREFILL_ARGUMENTS if name in remaining}
    if given and "num_prefill_replicas" not in given:
        raise ConfigError(f"{next(iter(given))} needs num_prefill_replicas.")
    return PrefillSettings(**given)


def _take_entries(remaining: dict[str, Any]) -> list[dict[str, Any]]:
    """An entry for each model. A command line gives `models` as JSON."""
    model, names = remaining.pop("model", None), remaining.pop("served_model_name", None)
    if "models" not in remaining:
        return entries_of([model], _as_texts(names) if names else None)
    if model or names:
        raise ConfigError("With the argument models, give model and served_model_name in each of its entries.")
    return check_entries(from_json_or_text(remaining.pop("models")), set(SERVER_ARGUMENTS) - {"served_model_name"})


def _as_texts(value: object) -> list[str]:
    return ["" if each is None else str(each) for each in (value if isinstance(value, list) else [value])]


def _take_replica_range(remaining: dict[str, Any]) -> tuple[int, int]:
    fixed = _take_count(remaining, "num_replicas", 1)
    minimum, maximum = _take_count(remaining, "min_replicas", 0), _take_count(remaining, "max_replicas", 1)
    if minimum is None and maximum is None:
        return fixed or 1, fixed or 1
    if fixed or maximum is None:
        raise ConfigError("Give either num_replicas, or max_replicas (and perhaps min_replicas) to autoscale.")
    if minimum is not None and minimum > maximum:
        raise ConfigError(f"min_replicas ({minimum}) is above max_replicas ({maximum}).")
    return 1 if minimum is None else minimum, maximum


def _take_count(remaining: dict[str, Any], name: str, minimum: int) -> int | None:
    if (value := remaining.pop(name, None)) is None:
        return None
    if not str(value).isdecimal() or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)
