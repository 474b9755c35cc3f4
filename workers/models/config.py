"""A model's shape, read from its config.json. Plain data, so that the driver and every worker can hold it."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vattn.workers.errors import ConfigError
from vattn.workers.models.files import SMALL_FILES, locate, read_json


@dataclass(frozen=True)
class Family:
    model: str  # module:Class, in this package
    model_type: str  # transformers' name for its config
    activation: str = "silu"


FAMILIES = {
    "LlamaForCausalLM": Family("llama:Llama", "llama"),
    "MistralForCausalLM": Family("llama:Llama", "mistral"),
    "MixtralForCausalLM": Family("mixtral:Mixtral", "mixtral"),
    "Qwen2ForCausalLM": Family("qwen2:Qwen2", "qwen2"),
    "Qwen3ForCausalLM": Family("qwen3:Qwen3", "qwen3"),
    "Qwen3MoeForCausalLM": Family("qwen3:Qwen3", "qwen3_moe"),
    "Gemma3ForCausalLM": Family("gemma3:Gemma3", "gemma3_text", "gelu_pytorch_tanh"),
    "Gemma3ForConditionalGeneration": Family("gemma3:Gemma3", "gemma3", "gelu_pytorch_tanh"),
}
ROPE_TYPES = {  # with the numbers that each needs
    "default": ("rope_theta",),
    "linear": ("rope_theta", "factor"),
    "llama3": ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("rope_theta", "factor", "original_max_position_embeddings"),
}
ROPE_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
FULL, SLIDING = "full_attention", "sliding_attention"
UNSUPPORTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "dual_chunk_attention_config",
)


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int  # for each token
    renormalised: bool  # so that the shares of those add up to one
    intermediate_size: int
    layers: frozenset[int]  # the others have a plain MLP


@dataclass(frozen=True)
class ModelConfig:
    name: str  # a folder, or a name on the Hub
    revision: str | None
    architecture: str
    dtype: str | None
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    ropes: tuple[dict[str, Any], ...]  # for each layer, transformers' rope_parameters
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees, its own included; None for all
    attention_scalar: float  # scores are divided by its root
    mixture: Mixture | None
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    eos_token_ids: frozenset[int]


def read_model_config(name: str, revision: str | None = None) -> ModelConfig:
    folder = locate(name, revision, SMALL_FILES)
    path = folder / "config.json"
    raw = read_json(path)
    if not (raw.get("architectures") or raw.get("model_type")):
        raise ConfigError(f"{path} names neither architectures nor a model_type; vattn runs {', '.join(FAMILIES)}.")
    typed = [each for each, family in FAMILIES.items() if family.model_type == raw.get("model_type")]
    named = raw.get("architectures") or typed or f"{str(raw['model_type']).capitalize()}ForCausalLM"
    architectures = [str(each) for each in _listed(named)]
    architecture = next((each for each in FAMILIES if each in architectures), None)
    if architecture is None:
        raise ConfigError(f"{name} has the architecture {', '.join(architectures)}; vattn runs {', '.join(FAMILIES)}.")
    if raw.get("quantization_config"):
        raise ConfigError(f"{name} is quantised; vattn loads bfloat16, float16 and float32 weights.")

    from transformers import CONFIG_MAPPING

    family = FAMILIES[architecture]
    kind: Any = CONFIG_MAPPING[family.model_type]
    try:
        whole = kind.from_dict(raw)  # fills in defaults, and reads both spellings of the RoPE settings
    except Exception as error:  # its validation raises many kinds
        title = kind.__name__.removesuffix("Config")
        raise ConfigError(f"{path} is not a valid {title} config: {' '.join(str(error).split())}") from error
    parsed = whole.get_text_config()
    layer_types, head_dim = _layer_types(family, parsed), getattr(parsed, "head_dim", None)
    if head_dim is None:
        head_dim = parsed.hidden_size // max(parsed.num_attention_heads, 1)
    generation = folder / "generation_config.json"
    eos = _eos_ids(path, raw) | (_eos_ids(generation, read_json(generation)) if generation.exists() else set())
    config = ModelConfig(
        name=str(folder.resolve()) if os.path.isdir(os.path.expanduser(name)) else name,
        revision=revision,
        architecture=architecture,
        dtype=whole.dtype and str(whole.dtype).removeprefix("torch."),
        vocab_size=parsed.vocab_size,
        hidden_size=parsed.hidden_size,
        intermediate_size=parsed.intermediate_size,
        layers=parsed.num_hidden_layers,
        heads=parsed.num_attention_heads,
        kv_heads=parsed.num_key_value_heads,
        head_dim=head_dim,
        max_positions=parsed.max_position_embeddings,
        norm_eps=parsed.rms_norm_eps,
        ropes=tuple(dict(parsed.rope_parameters.get(each, parsed.rope_parameters)) for each in layer_types),
        windows=tuple(parsed.sliding_window if each == SLIDING else None for each in layer_types),
        attention_scalar=getattr(parsed, "query_pre_attn_scalar", head_dim),
        mixture=_mixture(family, parsed),
        tied_embeddings=parsed.tie_word_embeddings,
        attention_bias=bool(getattr(parsed, "attention_bias", False)),
        mlp_bias=bool(getattr(parsed, "mlp_bias", False)),
        eos_token_ids=frozenset(token for token in eos if 0 <= token < parsed.vocab_size),
    )
    if problem := _shape_problem(config) or _feature_problem(family, parsed) or _rope_problem(config):
        raise ConfigError(f"{config.name} has {problem}.")
    return replace(config, max_positions=_stretched_positions(config))


def _layer_types(family: Family, parsed: Any) -> list[str]:
    if family.model_type == "llama":  # some of its configs carry a sliding_window that the model never used
        return [FULL for _ in range(parsed.num_hidden_layers)]
    alike = [FULL if parsed.sliding_window is None else SLIDING] * parsed.num_hidden_layers
    return list(getattr(parsed, "layer_types", None) or alike)


def _mixture(family: Family, parsed: Any) -> Mixture | None:
    layers = frozenset(range(parsed.num_hidden_layers))
    if family.model_type == "mixtral":
        return Mixture(parsed.num_local_experts, parsed.num_experts_per_tok, True, parsed.intermediate_size, layers)
    if family.model_type == "qwen3_moe":
        step = max(parsed.decoder_sparse_step, 1)
        layers = frozenset(layer for layer in layers - set(parsed.mlp_only_layers) if (layer + 1) % step == 0)
        chosen, inner = parsed.num_experts_per_tok, parsed.moe_intermediate_size
        return Mixture(parsed.num_experts, chosen, parsed.norm_topk_prob, inner, layers)
    return None


def _stretched_positions(config: ModelConfig) -> int:
    """Many configs give the positions from before RoPE's stretch. Gemma's gives those after it."""
    rope = config.ropes[0]
    if rope["rope_type"] == "yarn":
        return max(config.max_positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if rope["rope_type"] == "linear" and not config.architecture.startswith("Gemma"):
        return int(config.max_positions * max(rope["factor"], 1))
    return config.max_positions


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _eos_ids(path: Path, raw: dict[str, Any]) -> set[int]:
    ids = _listed(raw.get("eos_token_id"))
    if not all(type(token) is int for token in ids):
        raise ConfigError(f"eos_token_id in {path} must be a token id or a list of them, not {raw['eos_token_id']!r}.")
    return set(ids)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _shape_problem(config: ModelConfig) -> str | None:
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "max_positions")
    if small := [size for size in sizes if getattr(config, size) < 1]:
        return f"no positive {', '.join(small)}"
    if config.heads % config.kv_heads:
        return f"{config.heads} attention heads, which its {config.kv_heads} KV heads do not divide"
    if config.head_dim < 2 or config.head_dim % 2:
        return f"a head_dim of {config.head_dim}; RoPE needs a positive, even one"
    if not _is_positive(config.norm_eps):
        return f"an rms_norm_eps of {config.norm_eps}, which must be a positive number"
    if not _is_positive(config.attention_scalar):
        return f"a query_pre_attn_scalar of {config.attention_scalar}, which must be a positive number"
    if (mixture := config.mixture) and not 1 <= mixture.chosen <= mixture.experts:
        return f"a num_experts_per_tok of {mixture.chosen}, which must be from 1 to its {mixture.experts} experts"
    if mixture and mixture.intermediate_size < 1:
        return "no positive moe_intermediate_size"
    return None


def _feature_problem(family: Family, parsed: Any) -> str | None:
    activation = getattr(parsed, "hidden_activation", None) or parsed.hidden_act
    layer_types = set(_layer_types(family, parsed))
    if activation != family.activation:
        return f"the activation {activation!r}; only {family.activation!r} is supported"
    if others := layer_types - {FULL, SLIDING}:
        return f"layers of type {', '.join(sorted(others))}; the supported types are {FULL}, {SLIDING}"
    if SLIDING in layer_types and not _is_positive(parsed.sliding_window):
        return f"sliding layers with a sliding_window of {parsed.sliding_window}, which must be a positive number"
    if used := [key for key in UNSUPPORTED if getattr(parsed, key, None)]:
        return f"{', '.join(used)}, which vattn's attention and output head do not support"
    return None


def _rope_problem(config: ModelConfig) -> str | None:
    for rope in config.ropes:
        if str(rope.get("rope_type")) not in ROPE_TYPES:
            return f"RoPE of type {rope.get('rope_type')!r}; the supported types are {', '.join(ROPE_TYPES)}"
        numbers = [*ROPE_TYPES[rope["rope_type"]], *(key for key in ROPE_OPTIONS if rope.get(key))]
        if lacking := [key for key in numbers if not _is_positive(rope.get(key))]:
            return f"no positive number for RoPE's {', '.join(lacking)}"
        if rope["rope_type"] == "llama3" and rope["high_freq_factor"] < rope["low_freq_factor"]:
            return "a high_freq_factor below its low_freq_factor"
        if rope["rope_type"] == "yarn" and rope["rope_theta"] <= 1:
            return "a rope_theta that is not above 1, as YaRN needs"
        if rope.get("partial_rotary_factor") not in (None, 1):
            return "a partial_rotary_factor; only RoPE over the whole head is supported"
    return None
