"""Reads an adapter as PEFT saves it. Whatever vattn cannot apply is refused, so that no adapter is applied in part."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from vattn.runtime.errors import ConfigError
from vattn.runtime.sampling_params import brief
from vattn.workers.spec.files import Json, locate, read_json

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<matrix>[AB])\.weight")
# The keys that may have any value. They are read below, or the tensors say the same, or they bear only on training.
# PEFT turns each of its other variants on with a key of its own, so any other key must be off.
HARMLESS_KEYS = {
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "auto_mapping", "task_type", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "megatron_config", "qalora_group_size", "runtime_config"),
    *("eva_config", "ensure_weight_tying", "merge_weights"),
}
PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others change the base weights too


class LoraModule(NamedTuple):
    name: str
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scaling: float


def read_adapter(path: str) -> list[LoraModule]:
    folder = locate(path, None, [CONFIG, TENSORS])
    _check_config(config := read_json(folder / CONFIG))
    return list(_modules(_read_tensors(folder), config))


def _check_config(config: Json) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ConfigError(f"Its peft_type is {brief(kind)}, and vattn applies only LORA.")
    for key, value in config.items():
        changes_base = key == "init_lora_weights" and value not in PLAIN_INITS
        if changes_base or (key not in HARMLESS_KEYS and value and value != "none"):
            raise ConfigError(
                f"Its {CONFIG} has {key[:50]}: {brief(value)}, which vattn cannot apply. Merge it into the model with "
                "PEFT's merge_and_unload(), and serve the result."
            )


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    if not (folder / TENSORS).exists():
        raise ConfigError(f"{folder} has no {TENSORS}; pickled .bin files are never loaded.")
    try:
        return load((folder / TENSORS).read_bytes())  # not mapped, as a trainer may overwrite the file meanwhile
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"Cannot read {folder / TENSORS} ({error}); is it saved whole?") from error


def _modules(tensors: dict[str, Tensor], config: Json) -> Iterator[LoraModule]:
    matrices: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(tensors.items()):
        if not (found := TENSOR_NAME.fullmatch(name)):
            raise ConfigError(
                f"It has the tensor {name[:200]}, and vattn applies only linear layers' lora_A and lora_B."
            )
        matrices.setdefault(found["module"], {})[found["matrix"]] = tensor
    for module, pair in matrices.items():
        if len(pair) < 2 or not all(each.is_floating_point() and each.numel() and each.dim() for each in pair.values()):
            raise ConfigError(f"It needs both lora_A and lora_B for {module}, as floating-point matrices.")
        rank = len(pair["A"])
        scaling = _alpha(config, module) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        yield LoraModule(module, pair["A"], pair["B"], scaling)


def _alpha(config: Json, module: str) -> float:
    """A key of alpha_pattern is a regular expression for the end of a module's name, from a dot on."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(own, config.get("lora_alpha", 8)))
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise ConfigError(f"Its lora_alpha or its alpha_pattern is not valid: {error}") from error
