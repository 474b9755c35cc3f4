"""What a config may hold that vattn cannot run. Each check returns the end of "The model has ...", or None."""

import math
from typing import TYPE_CHECKING, Any

from vattn.workers.spec.families import FAMILIES, FULL, SLIDING, layer_types_of

if TYPE_CHECKING:
    from vattn.workers.spec.model_config import ModelConfig

ROPE_TYPES = {  # with the numbers that each needs
    "default": ("rope_theta",),
    "linear": ("rope_theta", "factor"),
    "llama3": ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("rope_theta", "factor", "original_max_position_embeddings"),
}
ROPE_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
UNSUPPORTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "dual_chunk_attention_config",
)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def shape_problem(config: "ModelConfig") -> str | None:
    sizes = ("vocab_size", "hidden_size", "layers", "heads", "kv_heads", "max_positions")
    if small := [size for size in sizes if getattr(config, size) < 1]:
        return f"no positive {', '.join(small)}"
    if config.heads % config.kv_heads:
        return f"{config.heads} attention heads, which its {config.kv_heads} KV heads do not divide"
    if config.head_dim < 2 or config.head_dim % 2:
        return f"a head_dim of {config.head_dim}, which must be positive and even"
    return None


def layer_problem(parsed: Any) -> str | None:
    layer_types = set(layer_types_of(parsed))
    if others := layer_types - {FULL, SLIDING}:
        return f"layers of type {', '.join(sorted(others))}, not {FULL} or {SLIDING}"
    if SLIDING in layer_types and not _is_positive(parsed.sliding_window):
        return f"sliding layers with a sliding_window of {parsed.sliding_window}, which must be a positive number"
    if used := [key for key in UNSUPPORTED if getattr(parsed, key, None)]:
        return f"{', '.join(used)}, which is not supported"
    return None


def family_problem(config: "ModelConfig", parsed: Any) -> str | None:
    activation, wanted = getattr(parsed, "hidden_activation", None) or parsed.hidden_act, FAMILIES[config.architecture]
    if activation != wanted.activation:
        return f"the activation {activation!r}; only {wanted.activation!r} is supported"
    for key in ("intermediate_size", "moe_intermediate_size", "rms_norm_eps", "query_pre_attn_scalar"):
        if not _is_positive(getattr(parsed, key, 1)):
            return f"{key} of {getattr(parsed, key)}, which must be a positive number"
    if (mixture := config.mixture) and not 1 <= mixture.chosen <= mixture.experts:
        return f"a num_experts_per_tok of {mixture.chosen}, which must be from 1 to its {mixture.experts} experts"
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
