"""Finds what vattn cannot run in a model's config.

Each check returns the end of the sentence "The model has ...", or None. `text` is transformers' config of the text
model.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from vattn.workers.spec.families import FAMILIES, FULL, GEMMA4_TYPES, LINEAR, SLIDING, Family, layer_types_of
from vattn.workers.spec.model_shape import LatentShape, ModelShape, MoeShape, Rope, rotary_dim

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
ROPE_TYPES = {  # with the numbers that each needs
    "default": ("rope_theta",),
    "linear": ("rope_theta", "factor"),
    "llama3": ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("rope_theta", "factor", "original_max_position_embeddings"),
    "longrope": ("rope_theta", "factor", "original_max_position_embeddings"),
    "proportional": ("rope_theta",),
}
ROPE_OPTIONS = (
    "factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "llama_4_scaling_beta",
)
UNSUPPORTED = {  # settings that must be absent or off unless the family reads them, and what they stand for
    "attn_logit_softcapping": "capped attention scores",
    "final_logit_softcapping": "capped logits",
    "use_bidirectional_attention": "attention that is not causal",
    "dual_chunk_attention_config": "dual chunk attention",
}
POSITIVE = ("intermediate_size", "rms_norm_eps", "query_pre_attn_scalar", "swiglu_limit")
POSITIVE_IF_SET = ("attn_logit_softcapping", "final_logit_softcapping")
HYBRID_SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "shared_expert_intermediate_size",
)


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def varying_settings(text: "PreTrainedConfig") -> set[str]:
    return set(getattr(text, "per_layer_attributes", None) or ())


def config_problem(text: "PreTrainedConfig", fallback: bool) -> str | None:
    """What would keep a `ModelShape` from being read at all."""
    varying = varying_settings(text)
    if varying and type(text).model_type in GEMMA4_TYPES:  # each type of layer may have heads of its own
        layers = [(kind, text.per_layer_config[layer]) for layer, kind in enumerate(text.layer_types)]
        if len({(kind, each.head_dim, each.num_key_value_heads) for kind, each in layers}) == len({*text.layer_types}):
            varying -= {"head_dim", "num_key_value_heads"}
    if fallback:  # the model's own code handles the other settings
        varying &= {*SIZES, "head_dim", "num_key_value_heads", "sliding_window"}
    if varying:
        return f"layers that differ in {', '.join(sorted(varying))}"
    if lacking := [key for key in SIZES if not isinstance(getattr(text, key, None), int)]:
        return f"no {', '.join(lacking)} in its config"
    return None


def shape_problem(shape: ModelShape) -> str | None:
    if shape.full_heads and (problem := shape_problem(replace(shape.at_layer(-1), full_heads=()))):
        return problem
    sizes = ("vocab_size", "hidden_size", "layers", "heads", "kv_heads", "max_positions")
    if small := [size for size in sizes if not _is_positive(getattr(shape, size))]:
        return f"no positive {', '.join(small)}"
    if shape.heads % shape.kv_heads:
        return f"{shape.heads} attention heads, which its {shape.kv_heads} KV heads do not divide"
    if not isinstance(shape.head_dim, int) or shape.head_dim < 2 or shape.head_dim % 2:
        return f"a head_dim of {shape.head_dim}, which must be a positive, even integer"
    if len(shape.windows) != shape.layers:
        return f"{len(shape.windows)} layer_types for its {shape.layers} layers"
    return None


def layer_problem(text: "PreTrainedConfig", family: Family | None = None) -> str | None:
    layer_types, known = set(layer_types_of(text)), (FULL, LINEAR if family and family.hybrid else SLIDING)
    if others := layer_types.difference(known):
        return f"layers of type {', '.join(sorted(others))}, not {' or '.join(known)}"
    if layer_types == {LINEAR}:
        return f"only layers of type {LINEAR}; vattn's cache needs at least one of type {FULL}"
    if SLIDING in layer_types and not (isinstance(text.sliding_window, int) and text.sliding_window > 0):
        return f"sliding layers with a sliding_window of {text.sliding_window}, which must be a positive integer"
    # Gemma 4's "vision" lets only an image's tokens see ahead.
    unread = [
        key for key in UNSUPPORTED if not (family and key in family.settings) and getattr(text, key, 0) != "vision"
    ]
    if used := [f"{UNSUPPORTED[key]} ({key})" for key in unread if getattr(text, key, None)]:
        return f"{' and '.join(used)}, which vattn does not support"
    return None


def general_problem(shape: ModelShape, text: "PreTrainedConfig") -> str | None:
    """What the Transformers fallback would find too, but only after the weights were downloaded."""
    if getattr(text, "kv_lora_rank", None) and getattr(text, "v_head_dim", shape.head_dim) != shape.head_dim:
        return "latent attention (kv_lora_rank)"
    return None


def family_problem(shape: ModelShape, text: "PreTrainedConfig") -> str | None:
    """What a family's own file does not implement."""
    if FAMILIES[shape.architecture].vision == "smolvlm" and type(text).model_type != "llama":
        return f"a text model of type {type(text).model_type}; only llama is supported"
    if shape.architecture.startswith("Mistral3") and text.model_type not in ("mistral", "ministral3"):
        return f"a text model of type {text.model_type}; only mistral and ministral3 are supported"
    activation, family = getattr(text, "hidden_activation", None) or text.hidden_act, FAMILIES[shape.architecture]
    if activation != family.activation:
        return f"the activation {activation!r}; only {family.activation!r} is supported"
    for key in (*POSITIVE, *(key for key in POSITIVE_IF_SET if getattr(text, key, None) is not None)):
        if not _is_positive(getattr(text, key, 1)):
            return f"{key} of {getattr(text, key)}, which must be a positive, finite number"
    if shape.moe and (problem := _moe_problem(shape.moe)):
        return problem
    for layer, rope in enumerate(shape.ropes):
        head_dim, may_be_partial = (
            shape.at_layer(layer).head_dim,
            family.partial_rope or rope.get("rope_type") == "proportional",
        )
        if problem := _rotary_problem(rope, head_dim, may_be_partial) or _rope_problem(rope, head_dim):
            return problem
    if shape.moe and (scoring := getattr(text, "scoring_func", "sigmoid")) != "sigmoid" and hasattr(text, "n_group"):
        return f"the scoring_func {scoring!r}; only 'sigmoid' is supported"
    if getattr(text, "swiglu_alpha", 1.702) != 1.702:
        return f"a swiglu_alpha of {text.swiglu_alpha}; only 1.702 is supported"
    if shape.full_heads:
        return _gemma4_problem(shape, text)
    if shape.latent:
        return _latent_problem(shape, shape.latent)
    return _hybrid_problem(shape, text) if family.hybrid else None


def _gemma4_problem(shape: ModelShape, text: "PreTrainedConfig") -> str | None:
    if shape.shared_layers < 0 or {*shape.windows[: max(shape.cached_layers, 0)]} != {*shape.windows}:
        return f"a num_kv_shared_layers of {shape.shared_layers}, which must leave a layer of each type its own cache"
    if (size := shape.settings["hidden_size_per_layer_input"] or 0) < 0:
        return f"a hidden_size_per_layer_input of {size}, which must not be negative"
    if size and text.vocab_size_per_layer_input != shape.vocab_size:
        return "a vocab_size_per_layer_input that differs from its vocab_size"
    return None


def _latent_problem(shape: ModelShape, latent: LatentShape) -> str | None:
    sizes = latent.kv_rank, latent.plain_dim, latent.value_dim, 1 if latent.q_rank is None else latent.q_rank
    if not all(map(_is_positive, sizes)):
        return "a q_lora_rank, kv_lora_rank, qk_nope_head_dim or v_head_dim that is not positive"
    if shape.head_dim not in (16, 32, 64):
        return f"a qk_rope_head_dim of {shape.head_dim}; only 16, 32 and 64 are supported"
    return None


def _moe_problem(moe: MoeShape) -> str | None:
    if not _is_positive(moe.intermediate_size):
        return f"moe_intermediate_size of {moe.intermediate_size}, which must be a positive, finite number"
    if not 1 <= moe.top_k <= moe.experts:
        return f"a num_experts_per_tok of {moe.top_k}, which must be from 1 to its {moe.experts} experts"
    if not _is_positive(moe.groups) or moe.experts % moe.groups or 1 < moe.groups == moe.experts:
        return f"an n_group of {moe.groups}, which must divide its {moe.experts} experts into groups of two or more"
    if moe.top_groups not in range(least := math.ceil(moe.top_k * moe.groups / moe.experts), moe.groups + 1):
        return f"a topk_group of {moe.top_groups}, which must be from {least} to its {moe.groups} groups of experts"
    if (moe.shared_size or 0) < 0:
        return "shared experts of a negative number or size"
    if not _is_positive(moe.scale):
        return f"a routed_scaling_factor of {moe.scale}, which must be a positive, finite number"
    return None


def _hybrid_problem(shape: ModelShape, text: "PreTrainedConfig") -> str | None:
    if small := [key for key in HYBRID_SIZES if not _is_positive(getattr(text, key, 1))]:
        return f"no positive {', '.join(small)}"
    if (delta := shape.delta) and delta.value_heads % delta.key_heads:
        return f"{delta.value_heads} linear value heads, which its {delta.key_heads} linear key heads do not divide"
    if delta and delta.conv_width < 2:
        return f"a linear_conv_kernel_dim of {delta.conv_width}, which must be at least 2"
    if not getattr(text, "attn_output_gate", True):
        return "attention without an output gate (attn_output_gate), which vattn does not support in this architecture"
    if (gate := getattr(text, "output_gate_type", None)) not in (None, "silu", "swish"):
        return f"the output_gate_type {gate!r}; only 'silu', also called 'swish', is supported"
    return None


def _rotary_problem(rope: Rope, head_dim: int, may_be_partial: bool) -> str | None:
    if (factor := rope.get("partial_rotary_factor")) in (None, 1):
        return None
    if not may_be_partial:
        return "a partial_rotary_factor; this architecture has RoPE only over the whole head"
    if not (_is_positive(factor) and rotary_dim(rope, head_dim) in range(2, head_dim + 1, 2)):
        return f"a partial_rotary_factor of {factor}, which must give an even part of its heads of {head_dim}"
    return None


def _rope_problem(rope: Rope, head_dim: int) -> str | None:
    if str(rope.get("rope_type")) not in ROPE_TYPES:
        return f"RoPE of type {rope.get('rope_type')!r}; the supported types are {', '.join(ROPE_TYPES)}"
    numbers = dict.fromkeys([*ROPE_TYPES[rope["rope_type"]], *(key for key in ROPE_OPTIONS if rope.get(key))])
    if lacking := [key for key in numbers if not _is_positive(rope.get(key))]:
        return f"no positive, finite number for RoPE's {', '.join(lacking)}"
    if rope["rope_type"] == "llama3" and rope["high_freq_factor"] < rope["low_freq_factor"]:
        return "a high_freq_factor below its low_freq_factor"
    if rope["rope_type"] == "yarn" and rope["rope_theta"] <= 1:
        return "a rope_theta that is not above 1, as YaRN needs"
    if rope.get("llama_4_scaling_beta") and not _is_positive(rope.get("original_max_position_embeddings")):
        return "a llama_4_scaling_beta, but no positive original_max_position_embeddings"
    for key in ("short_factor", "long_factor") if rope["rope_type"] == "longrope" else ():
        factors, count = rope.get(key), rotary_dim(rope, head_dim) // 2
        if not (isinstance(factors, list) and len(factors) == count and all(map(_is_positive, factors))):
            return f"a {key} for RoPE that is not a list of {count} positive, finite numbers"
    return None
