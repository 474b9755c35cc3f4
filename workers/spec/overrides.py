"""Applies --hf-overrides to a model's config.json."""

from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import Json

ROPE_OBJECTS = ("rope_scaling", "rope_parameters")  # the old and the new name of one object
ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor")  # These may stand in that object, or beside it.


def with_overrides(config: Json, overrides: Json) -> Json:
    """An override replaces a key's whole value, except that a nested config, such as text_config, is merged."""
    merged = _without_replaced_rope(config, overrides)
    for key, value in overrides.items():
        is_nested_config = key.endswith("_config") and key != "quantization_config"
        if is_nested_config and isinstance(value, dict) and isinstance(config.get(key), dict):
            value = with_overrides(config[key], value)
        merged[key] = value
    if "torch_dtype" in overrides and "dtype" not in overrides:  # transformers prefers the new name.
        merged.pop("dtype", None)
    return merged


def _without_replaced_rope(config: Json, overrides: Json) -> Json:
    """A copy of the config in which RoPE overrides take effect, whichever spelling the file and the overrides use.

    Otherwise the file's spelling could win over the override, or a new scaling could drop the model's rope_theta.
    """
    config = dict(config)
    replaces_object = overrides.keys() & set(ROPE_OBJECTS)
    if not replaces_object and not overrides.keys() & set(ROPE_NUMBERS):
        return config
    for name in ROPE_OBJECTS:
        if not isinstance(rope := config.get(name), dict):
            continue
        if any(isinstance(each, dict) for each in rope.values()):
            if "rope_parameters" not in overrides:
                raise ConfigError("This model has RoPE settings for each kind of layer. Override its rope_parameters.")
            continue
        config |= {key: rope[key] for key in ROPE_NUMBERS if key in rope}
        config[name] = None if replaces_object else {key: rope[key] for key in rope if key not in ROPE_NUMBERS}
    return config
