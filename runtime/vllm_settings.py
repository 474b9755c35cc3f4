"""Turns settings as a vLLM user gives them into vattn's own, by the table in `vllm_flags.py`."""

import contextlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from vattn.runtime import setting_values as parse
from vattn.runtime.errors import ConfigError
from vattn.runtime.vllm_flags import FLAGS, IGNORED_VALUES, RENAMED, TUNES_VLLM, Arity, Flag, Support

log = logging.getLogger(__name__)

HF_OVERRIDE_KEYS = ("rope_scaling", "rope_theta")  # vLLM once had a flag for each of these keys of a model's config.
# In vLLM, None asks for the default of these. vattn's defaults for them are not None.
NONE_IS_DEFAULT = ("attention_backend", "distributed_executor_backend", "enable_prefix_caching", "enforce_eager")


def flag_spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def negated_switch(name: str) -> str | None:
    """The name of the switch that `name` turns off: no_x turns off x, and enable_x and disable_x each other."""
    candidates = [name.removeprefix("no_"), re.sub("^enable_", "disable_", name), re.sub("^disable_", "enable_", name)]
    switches = (each for each in candidates if each in FLAGS and FLAGS[each].arity is Arity.SWITCH)
    return None if name in FLAGS else next(switches, None)


def translate(given: Mapping[str, Any], own: Collection[str], as_flags: bool = False) -> dict[str, Any]:
    """Return the settings with vLLM's names for them replaced, and with those that vattn ignores taken out.

    `own` names the settings that the caller has. A name that neither it nor vLLM has is left for the caller to report.
    What is ignored gets one notice, and what is refused one ConfigError. With `as_flags`, both spell names as flags.
    """
    latest: dict[str, tuple[str, Any]] = {}  # The last spelling of a setting counts. It is kept for the messages.
    for name, value in given.items():
        if value is None and name in NONE_IS_DEFAULT:
            continue
        shown = flag_spelling(name) if as_flags else name
        if name not in own and (switch := negated_switch(name)):
            name, value = switch, not _checked(shown, parse.switch, value)
        if name == "kv_cache_memory_bytes" and re.fullmatch(r"[\d.]+[kmgt]", str(value)):
            value = f"{value}B"  # vLLM's lower-case suffixes are powers of 1,000.
        latest[RENAMED.get(name, name)] = shown, value

    settings: dict[str, Any] = {}
    ignored, refused = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)  # both by reason
    for name, (shown, value) in latest.items():
        flag, with_value = FLAGS.get(name), f"{shown}{' ' if as_flags else '='}{value}"
        if isinstance(value, str) and value.lower() in IGNORED_VALUES.get(name, "").split():
            ignored[TUNES_VLLM].append(with_value)
        elif name in own or name in HF_OVERRIDE_KEYS or flag is None:
            settings[name] = value
        elif name == "served_model_name":  # vLLM's LLM takes it too, as a label for its metrics.
            ignored["only for a server"].append(shown)
        elif name in ("tokenizer_revision", "code_revision") and _is_the_models_revision(value, given):
            ignored["the same as the model's revision"].append(shown)
        elif flag.support is Support.WORKS:
            refused["it is a flag of `vattn serve` alone"].append(shown)
        elif flag.support is Support.IGNORED:
            ignored[flag.reason].append(shown)
        elif _asks_for_nothing(flag, value):
            ignored["asks for nothing"].append(shown)
        else:  # Only a flag with a few possible values shows its value, since another's may be a secret.
            refused[flag.reason].append(with_value if flag.harmless and flag.arity is Arity.ONE else shown)
    if refused:
        raise ConfigError("\n".join(f"Cannot use {', '.join(names)}: {why}." for why, names in refused.items()))
    if ignored:
        log.warning("Ignored: %s.", "; ".join(f"{', '.join(names)} ({why})" for why, names in ignored.items()))
    if keys := {key: from_json_or_text(settings.pop(key)) for key in HF_OVERRIDE_KEYS if key in settings}:
        overrides = _checked("hf_overrides", parse.json_object, settings.get("hf_overrides") or {})
        settings["hf_overrides"] = overrides | {key: value for key, value in keys.items() if value is not None}
    return settings


def from_json_or_text(value: Any) -> Any:
    """Text that is valid JSON stands for that value. Anything else is returned as it is."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _checked(shown: str, parser: parse.Parser, value: Any) -> Any:
    try:
        return parser(value)
    except ValueError as expected:
        raise ConfigError(f"{shown} must be {expected}, not {value!r}.") from None


def _is_the_models_revision(revision: Any, given: Mapping[str, Any]) -> bool:
    """A tokenizer that is not the model's is read from its main branch."""
    has_own_tokenizer = given.get("tokenizer") is not None
    return bool(revision == (given.get("revision") or "main")) and (revision == "main" or not has_own_tokenizer)


def _asks_for_nothing(flag: Flag, value: Any) -> bool:
    """Whether the value is off, zero or empty, as in --cpu-offload-gb 0, or listed as harmless."""

    def is_off(part: Any) -> bool:
        if isinstance(part, Mapping):
            return all(map(is_off, part.values()))
        return not part or str(part).lower() in ("none", "false")

    return str(value).lower() in flag.harmless or is_off(from_json_or_text(value))
