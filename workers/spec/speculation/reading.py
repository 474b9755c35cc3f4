"""Reads --speculative-config, with vLLM's keys, and refuses a drafter that does not fit the model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vattn.workers.spec.config_cache import cached_shape
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import SMALL_FILES, Json, locate, read_json
from vattn.workers.spec.model_config import ModelConfig, read_model_config
from vattn.workers.spec.parsing import parse_shape
from vattn.workers.spec.speculation.config import Speculation
from vattn.workers.spec.vision import VisionSettings

MAX_DRAFTS, MAX_NGRAM = 31, 32
KEYS = (
    *("method", "num_speculative_tokens", "model", "revision", "adaptive", "prompt_lookup_max", "prompt_lookup_min"),
    *("rejection_sample_method", "synthetic_acceptance_length", "draft_tensor_parallel_size"),
)
ALIASES = dict.fromkeys(["ngram_gpu", "[ngram]"], "ngram")
ALIASES |= dict.fromkeys(["qwen3_next_mtp", "qwen3_5_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "deepseek_mtp"], "mtp")
MTP_FAMILIES = ("Qwen3_5", "Qwen3Next", "Glm4Moe", "DeepseekV3")  # how their architectures' names begin
EAGLE3_VARIANTS = ("norm_before_fc", "fc_norm", "norm_output", "parallel_drafting")  # none of which is supported


def read_speculation(given: Json, target: ModelConfig, ranks: int) -> Speculation:
    given = {key: value for key, value in given.items() if value is not None}
    if unknown := [key for key in given if key not in KEYS]:
        raise _error(f"vattn does not support {', '.join(unknown)}. The keys are {', '.join(KEYS)}")
    if target.pooling:
        raise _error(f"{target.name} runs as a pooling model, which generates no tokens to draft")
    for key in "method", "model", "revision":
        if not isinstance(given.get(key, ""), str):
            raise _error(f"{key} must be text, not {given[key]!r}")
    method = given.get("method") or _implied_method(given.get("model", ""))
    method = ALIASES.get(method, method)
    if method not in METHODS:
        raise _error(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    adaptive = given.get("adaptive", True)
    if str(adaptive).lower() not in ("true", "false"):
        raise _error(f"adaptive must be true or false, not {adaptive!r}")
    if given.get("draft_tensor_parallel_size", ranks) != ranks:
        raise _error(f"a drafter is split as the model is, so draft_tensor_parallel_size must be {ranks} or left out")
    drafts = int(_number(given, "num_speculative_tokens", int, 1, MAX_DRAFTS))
    speculation = Speculation(
        method=method,
        max_drafts=drafts,
        adaptive=str(adaptive).lower() == "true",
        synthetic_length=_synthetic_length(given, drafts),
    )
    return METHODS[method](speculation, given, target)


def _error(problem: str) -> ConfigError:
    return ConfigError(f"--speculative-config: {problem}.")


def _number(given: Json, key: str, kind: type, low: float, high: float, default: Any = None) -> float:
    value = given.get(key, default)
    if type(value) not in (int, kind) or not low <= value <= high:
        expected = f"{'a whole number' if kind is int else 'a number'} from {low} to {high}"
        raise _error(f"{key} must be {expected}, " + ("and is missing" if value is None else f"not {value!r}"))
    return float(value)


def _implied_method(model: str) -> str:
    """As in vLLM, the drafter's name says what it is."""
    if not model:
        raise _error(f"give a method, one of {', '.join(METHODS)}")
    if model in ("ngram", "[ngram]"):
        return model
    return "eagle3" if "eagle3" in model.lower() else "draft_model"


def _synthetic_length(given: Json, drafts: int) -> float | None:
    method = given.get("rejection_sample_method", "standard")
    if method not in ("standard", "strict", "synthetic"):
        raise _error(f"rejection_sample_method must be standard or synthetic, not {method!r}")
    if method == "synthetic":
        return _number(given, "synthetic_acceptance_length", float, 1, drafts + 1)
    if "synthetic_acceptance_length" in given:
        raise _error('synthetic_acceptance_length needs "rejection_sample_method": "synthetic"')
    return None


def _model_name(given: Json, method: str) -> str:
    if not given.get("model"):
        raise _error(f"{method} needs a model: the drafter's folder, or its name on the Hub")
    return str(given["model"])


def _ngram(speculation: Speculation, given: Json, target: ModelConfig) -> Speculation:
    shortest = _number(given, "prompt_lookup_min", int, 1, MAX_NGRAM, default=1)
    longest = _number(
        given, "prompt_lookup_max", int, int(shortest), MAX_NGRAM, max(int(shortest), speculation.longest_ngram)
    )
    return replace(speculation, longest_ngram=int(longest))


def _draft_model(speculation: Speculation, given: Json, target: ModelConfig) -> Speculation:
    model = read_model_config(_model_name(given, "draft_model"), given.get("revision"), vision=VisionSettings(0))
    if model.vocab_size != target.vocab_size:
        raise _error(
            f"a draft model needs the model's vocabulary, but {model.name} has {model.vocab_size} tokens and "
            f"{target.name} has {target.vocab_size}"
        )
    if model.delta or model.pooling or model.runs_on_transformers:
        kind = "has recurrent layers" if model.delta else "is not of a text model family that vattn runs itself"
        raise _error(f"{model.name} cannot be a draft model, since it {kind}")
    return replace(speculation, model=model, catches_up=True)


def _mtp(speculation: Speculation, given: Json, target: ModelConfig) -> Speculation:
    if target.runs_on_transformers or not target.architecture.startswith(MTP_FAMILIES):
        raise _error(
            f"mtp is for Qwen3.5, Qwen3-Next, GLM and DeepSeek V3, and {target.name} is a {target.architecture}"
        )
    if given.get("model", target.name) != target.name:
        raise _error("mtp uses the head in the model's own checkpoint, so leave out model")
    raw = target.config_json or {}
    for key in "mtp_num_hidden_layers", "num_nextn_predict_layers":
        if (layers := (raw.get("text_config") or raw).get(key, 1)) != 1:
            raise _error(f"mtp needs a head of one layer, and {target.name} has {key} of {layers}")
    full = next(n for n in range(target.layers) if not (target.delta and n in target.delta.layers))
    model = replace(target, layers=1, ropes=(target.ropes[full],), windows=(None,), delta=None, vision=None)
    return replace(speculation, model=model, reads_next_token=True)


def _eagle3(speculation: Speculation, given: Json, target: ModelConfig) -> Speculation:
    """The original format, which SpecForge also writes, is a Llama config. That of `speculators` wraps one."""
    name, revision = _model_name(given, "eagle3"), given.get("revision")
    if target.runs_on_transformers:
        raise _error(
            f"eagle3 needs a model family that vattn runs itself, and {target.name} is a {target.architecture}"
        )
    path = locate(name, revision, SMALL_FILES) / "config.json"
    raw = read_json(path)
    layer, more = raw.get("transformer_layer_config", raw), raw.get("eagle_config") or {}
    if not (isinstance(layer, dict) and isinstance(more, dict) and "draft_vocab_size" in raw):
        raise _error(f"{name} is no EAGLE-3 head, since its config.json has no draft_vocab_size")
    usual = dict.fromkeys(EAGLE3_VARIANTS, False) | {"use_aux_hidden_state": True, "model_type": "llama"}
    found = raw | more | {"model_type": layer.get("model_type", "llama")}
    if unusual := [f"{key} is {found[key]!r}" for key in usual if found.get(key) not in (None, usual[key])]:
        raise _error(f"{name} is a variant of EAGLE-3 that vattn does not run: {', '.join(unusual)}")
    layer = layer | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    shape = cached_shape(layer, lambda: parse_shape(name, revision, path, layer, None))
    for key, wanted in ("layers", 1), ("hidden_size", target.hidden_size), ("vocab_size", target.vocab_size):
        if getattr(shape, key) != wanted:
            raise _error(
                f"an EAGLE-3 head for {target.name} needs {key} of {wanted}, and {name} has {getattr(shape, key)}"
            )
    tapped = (raw | more).get("eagle_aux_hidden_state_layer_ids") or [2, target.layers // 2, target.layers - 3]
    if not isinstance(tapped, list) or len([n for n in range(target.layers) if n in tapped]) != len(tapped):
        raise _error(
            f"{name} reads the layers {tapped}, which are not distinct layers of the {target.layers} of {target.name}"
        )
    return replace(
        speculation,
        model=ModelConfig(**vars(shape), name=name, revision=revision, eos_token_ids=frozenset(), config_json=raw),
        reads_next_token=True,
        tapped_layers=tuple(sorted(tapped)),
        draft_vocab_size=int(_number(raw, "draft_vocab_size", int, 1, target.vocab_size)),
        norm_before_residual=bool(raw.get("norm_before_residual")),
    )


METHODS: dict[str, Callable[[Speculation, Json, ModelConfig], Speculation]] = {
    "ngram": _ngram,
    "draft_model": _draft_model,
    "mtp": _mtp,
    "eagle3": _eagle3,
}
