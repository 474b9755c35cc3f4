"""The settings of each of a server's models, and the settings for sharing memory between them."""

import contextlib
import difflib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from os import PathLike
from typing import Any, NamedTuple

from vattn.runtime import setting_values as parse
from vattn.runtime.config import EngineConfig, parse_settings, setting
from vattn.runtime.errors import ConfigError, EngineError
from vattn.runtime.vllm_settings import translate

ENGINE_SETTINGS = [each.name for each in fields(EngineConfig)]
MODEL_SETTINGS = [*ENGINE_SETTINGS, "served_model_name"]  # What an entry of `models` may have.


def size_or_zero(value: Any) -> int:
    try:
        return 0 if str(value) == "0" else parse.size(value)
    except ValueError as expected:
        raise ValueError(f"0 or {expected}") from None


@dataclass(frozen=True)
class SharingSettings:
    """How several models share memory. A server with one model does not use these."""

    max_awake_weights: int | str | None = setting(
        None,
        parse.size,
        "The most memory for awake models' weights on each device. By default, what leaves a GPU room for the cache.",
    )
    max_host_weights: int | str | None = setting(
        None, size_or_zero, "The most host memory for sleeping models' weights. By default, half of the RAM."
    )
    model_turn_seconds: float = setting(
        5.0, parse.seconds, "How long a model that is in use keeps its place while another model waits."
    )

    def __post_init__(self) -> None:
        parse_settings(self)


class ModelSpec(NamedTuple):
    config: EngineConfig
    names: list[str]  # Responses and metrics have the first.


@contextlib.contextmanager
def naming_model(name: str) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except (ConfigError, EngineError) as error:
        raise type(error)(f"For the model {name}: {error}") from None


def check_entries(entries: object, server_settings: Collection[str]) -> list[dict[str, Any]]:
    """Check the form of `models`, and return its entries as mappings. An entry cannot have `server_settings`."""
    if not isinstance(entries, list) or not entries:
        raise ConfigError("models must be a list with an entry for each model, as in `- model: NAME`.")
    checked = [dict(each) if isinstance(each, Mapping) else {"model": each} for each in entries]
    for number, entry in enumerate(checked, 1):
        if not entry.get("model") or not isinstance(entry["model"], str | PathLike):
            raise ConfigError(f"Entry {number} of models needs `model:`, with a folder or a name on the Hub as text.")
        for key in entry:
            if str(key).replace("-", "_") in server_settings:
                raise ConfigError(f"{key} is a setting of the whole server, so give it outside of models.")
    return checked


def read_specs(entries: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]) -> list[ModelSpec]:
    """Read a list of models. Each has the `shared` engine settings, except for those that its entry gives.

    A null in an entry asks for the setting's default.
    """
    specs = []
    for entry in entries:
        with naming_model(entry["model"]) if len(entries) > 1 else contextlib.nullcontext():
            specs.append(_read_spec(entry, shared))
    for name, count in Counter(name for spec in specs for name in set(spec.names)).items():
        if count > 1:
            raise ConfigError(f"{count} models are named {name}. Give each its own --served-model-name.")
    check_adapter_names(specs)
    return specs if len(specs) == 1 else [_on_this_machine(spec) for spec in specs]


def check_adapter_names(specs: Sequence[ModelSpec]) -> None:
    """A request's `model` names a model or an adapter, so no two of them may share a name."""
    for name, count in Counter(name for spec in specs for name in spec.config.adapter_paths).items():
        if any(name in spec.names for spec in specs):
            raise ConfigError(f"A model and an adapter are both named {name}. Rename the adapter in --lora-modules.")
        if count > 1:
            raise ConfigError(
                f"{count} models have an adapter named {name}. Give lora-modules in each model's entry of a --config "
                "file, with names that differ."
            )


def _read_spec(entry: Mapping[str, Any], shared: Mapping[str, Any]) -> ModelSpec:
    own = {str(key).replace("-", "_"): value for key, value in entry.items()}
    names = own.pop("served_model_name", None) or str(own["model"])
    names = names if isinstance(names, list) else [names]
    if not all(isinstance(name, str | int | float) for name in names):
        raise ConfigError(f"served_model_name must be a name or a list of names, not {names!r}.")
    for key in own.keys() - ENGINE_SETTINGS:
        if difflib.get_close_matches(key, ["served_model_name"], 1, 0.8):
            raise ConfigError(f"There is no setting {key!r}. Did you mean served_model_name?")
    inherited = {key: value for key, value in shared.items() if key not in own}
    given = translate({key: value for key, value in own.items() if value is not None}, ENGINE_SETTINGS)
    return ModelSpec(EngineConfig.of(**inherited | given), [str(name) for name in names])


def gpus_of(config: EngineConfig) -> range:
    """The numbers of the GPUs that a model's workers take, if they run on this machine's GPUs."""
    first = int(config.device.partition(":")[2] or 0)
    return range(first, first + config.num_workers // config.ranks_per_gpu)


def _on_this_machine(spec: ModelSpec) -> ModelSpec:
    """Ray gives each engine whole GPUs, so models that share a GPU have their workers in subprocesses."""
    backend = spec.config.distributed_executor_backend
    if backend == "ray":
        raise ConfigError(
            f"The model {spec.names[0]} cannot use --distributed-executor-backend ray, since Ray would give it GPUs "
            "of its own. With several models, leave the flag out or use mp."
        )
    if backend == "auto" and spec.config.num_workers > 1:
        return spec._replace(config=replace(spec.config, distributed_executor_backend="mp"))
    return spec


def entries_of(models: Sequence[str], names: Sequence[str] | None) -> list[dict[str, Any]]:
    """The entries for a plain list of models. One model has all the `names`, and several models have one each."""
    if len(models) == 1 or not names:
        return [{"model": model, "served_model_name": list(names or ())} for model in models]
    if len(names) != len(models):
        raise ConfigError(
            f"With {len(models)} models, --served-model-name needs {len(models)} names, in the same order, and it has "
            f"{len(names)}. To give a model more names, list the models in a --config file."
        )
    return [{"model": model, "served_model_name": name} for model, name in zip(models, names, strict=True)]
