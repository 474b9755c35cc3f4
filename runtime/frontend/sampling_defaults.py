"""Defaults for the sampling fields that a request leaves out: --generation-config and --override-generation-config."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, InvalidRequestError
from vattn.runtime.sampling_params import DEFAULTABLE_FIELDS, NUMBERS, SamplingParams
from vattn.workers.spec.files import Json, read_json
from vattn.workers.spec.model_config import ModelConfig

log = logging.getLogger(__name__)

FILE = "generation_config.json"
KEYS = (*DEFAULTABLE_FIELDS, "max_new_tokens")


class SamplingDefaults(NamedTuple):
    fields: dict[str, Any]  # keywords of SamplingParams
    max_tokens: int | None = None  # for a request that has no max_tokens
    max_tokens_cap: int | None = None  # for every request

    def params(self) -> SamplingParams:
        """The parameters of a Python call that gives none."""
        return SamplingParams(max_tokens=None if self.max_tokens else SamplingParams.max_tokens, **self.fields)

    def output_limit(self, params: SamplingParams, room: int) -> int:
        """The most tokens that a request may generate, if the context has `room` for so many more."""
        default = self.max_tokens and max(self.max_tokens, params.min_tokens)
        return min(params.max_tokens or default or room, self.max_tokens_cap or room, room)


def read_sampling_defaults(config: EngineConfig, model: ModelConfig) -> SamplingDefaults:
    """As in vLLM, a max_new_tokens that the user gives also caps every request. The model's own is only a default."""
    source, overrides = config.generation_config, config.override_generation_config or {}
    if unknown := sorted(overrides.keys() - KEYS):
        raise ConfigError(f"--override-generation-config takes {', '.join(KEYS)}, not {', '.join(unknown)}.")
    if source in (None, "vllm"):
        from_file = {}
    elif source == "auto":
        from_file = model.generation_config_json
    elif (path := Path(source, FILE).expanduser()).is_file():
        from_file = read_json(path)
    else:
        raise ConfigError(f"--generation-config must be auto, vllm, or a folder with a {FILE}, not {source!r}.")
    from_file = {key: value for key, value in from_file.items() if key not in overrides}
    given = _checked(overrides, "--override-generation-config")
    fields = _checked(from_file, FILE) | given
    max_tokens = fields.pop("max_new_tokens", None)
    return SamplingDefaults(fields, max_tokens, given.get("max_new_tokens") if source == "auto" else max_tokens)


def log_unused_recommendations(config: EngineConfig, model: ModelConfig) -> None:
    """Tell a user who has not chosen that vLLM would sample differently, since its default is the model's file."""
    if config.generation_config is not None:
        return
    overridden, recommended = config.override_generation_config or {}, model.generation_config_json
    unused = [
        f"{key}={json.dumps(value)}"
        for key in KEYS
        if key not in overridden and (value := recommended.get(key)) not in (None, getattr(SamplingParams, key, None))
    ]
    if unused:
        log.warning(
            "The model recommends %s. --generation-config auto makes that the default for requests, and "
            "--generation-config vllm hides this notice.",
            ", ".join(unused),
        )


def _checked(values: Json, source: str) -> dict[str, Any]:
    given = {key: values[key] for key in KEYS if values.get(key) is not None}
    try:
        SamplingParams(**{key: value for key, value in given.items() if key in DEFAULTABLE_FIELDS})
        if "max_new_tokens" in given:
            NUMBERS["max_tokens"].check("max_new_tokens", given["max_new_tokens"])
    except InvalidRequestError as error:
        raise ConfigError(f"In {source}, {error}") from None
    return given
