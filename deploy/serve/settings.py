"""The application's arguments: the engine's settings, and a few of its own. A command line gives them all as text."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from vattn.runtime.api.common.listening import find_api_key
from vattn.runtime.config import EngineConfig, ServerLimits
from vattn.runtime.errors import ConfigError

OWN = ("api_key", "served_model_name", "num_replicas", "min_replicas", "max_replicas", "target_ongoing_requests")
LIMITS = [each.name for each in fields(ServerLimits)]
SHUTDOWN_SECONDS = 300  # by default. The autoscaler picks the moment, and no orchestrator waits for the replica.
TARGET_ONGOING_REQUESTS = 64  # a GPU's batch has room for more requests than its cache usually has


@dataclass(frozen=True)
class Settings:
    engine: dict[str, Any]  # the keywords of `AsyncLLM`
    model_names: list[str]
    api_key: str | None
    limits: ServerLimits
    batch: int  # the requests that one replica runs at once
    min_replicas: int
    max_replicas: int
    target_ongoing_requests: int


def read_settings(arguments: Mapping[str, Any]) -> Settings:
    left = {name.replace("-", "_"): value for name, value in arguments.items()}
    if not left.get("model"):
        raise ConfigError("The argument model is required: serve run vattn.deploy.serve:build model=MODEL")
    api_key = find_api_key(str(left.pop("api_key") or "") if "api_key" in left else None)
    names = left.pop("served_model_name", None) or left["model"]
    least, most = _replicas(left)
    target = _take_count(left, "target_ongoing_requests", 1)
    left.setdefault("shutdown_timeout", SHUTDOWN_SECONDS)
    limits = ServerLimits(**{name: left.pop(name) for name in LIMITS if name in left})
    for name in left.keys() - {each.name for each in fields(EngineConfig)}:
        if near := difflib.get_close_matches(name, [*OWN, *LIMITS], 1, 0.8):
            raise ConfigError(f"There is no argument {name!r}. Did you mean {near[0]}?")

    config = EngineConfig.of(**left)
    engine = {each.name: getattr(config, each.name) for each in fields(config)}
    if config.distributed_executor_backend == "auto":
        engine["distributed_executor_backend"] = "ray"  # so that Ray knows what the workers take
    batch, _ = config.step_limits(on_gpu=config.device != "cpu")  # auto is settled only when a replica starts
    target = target or min(TARGET_ONGOING_REQUESTS, (batch + 1) // 2)
    model_names = [str(name) for name in (names if isinstance(names, list) else [names])]
    return Settings(engine, model_names, api_key, limits, batch, least, most, target)


def _replicas(left: dict[str, Any]) -> tuple[int, int]:
    fixed = _take_count(left, "num_replicas", 1)
    least, most = _take_count(left, "min_replicas", 0), _take_count(left, "max_replicas", 1)
    if least is None and most is None:
        return fixed or 1, fixed or 1
    if fixed or most is None:
        raise ConfigError("Give either num_replicas, or max_replicas (and perhaps min_replicas) to autoscale.")
    if least is not None and least > most:
        raise ConfigError(f"min_replicas ({least}) is above max_replicas ({most}).")
    return 1 if least is None else least, most


def _take_count(left: dict[str, Any], name: str, least: int) -> int | None:
    if (value := left.pop(name, None)) is None:
        return None
    if not str(value).isdecimal() or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
