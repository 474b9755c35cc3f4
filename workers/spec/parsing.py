"""From config.json to a `ModelShape`, by way of transformers' config classes.

They fill in each architecture's defaults, and read both spellings of the RoPE settings.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vattn.workers.spec import checks
from vattn.workers.spec.errors import ConfigError, one_line
from vattn.workers.spec.families import (
    FAMILIES,
    FULL,
    GEMMA4_TYPES,
    LINEAR,
    SLIDING,
    identify,
    layer_types_of,
    unsupported_model,
)
from vattn.workers.spec.files import Json
from vattn.workers.spec.model_shape import DeltaShape, LatentShape, ModelShape, MoeShape, Rope
from vattn.workers.spec.quantization import read_quantization
from vattn.workers.spec.remote_code import remote_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

LATENT_TYPES = ("deepseek_v3", "glm4_moe_lite")
OLDER_DEFAULTS = {"swiglu_limit": 7.0}  # what some versions of transformers fix in their code, and not in the config


def parse_shape(name: str, revision: str | None, path: Path, raw: Json, remote: str | None) -> ModelShape:
    """`remote` is the model's own class, if it needs the code that came with it."""
    from transformers import CONFIG_MAPPING

    architecture, model_type = (remote, "") if remote else identify(name, raw)
    quantization = read_quantization(name, raw)
    try:
        whole = remote_config(name, revision, raw) if remote else CONFIG_MAPPING[model_type].from_dict(raw)
    except Exception as error:  # its validation raises many kinds
        title = remote or CONFIG_MAPPING[model_type].__name__.removesuffix("Config")
        raise ConfigError(f"{path} is not a valid {title} config: {one_line(error)}") from error
    try:
        shape = _checked_shape(name, architecture, whole)
    except ConfigError:
        raise
    except Exception as error:  # each architecture gives its config's fields types and meanings of its own
        raise unsupported_model(name, f"a config that vattn cannot interpret ({one_line(error)})") from error
    return replace(shape, quantization=quantization, remote_code=bool(remote))


def _checked_shape(name: str, architecture: str, whole: "PreTrainedConfig") -> ModelShape:
    text = whole.get_text_config()
    if architecture not in FAMILIES:
        if problem := checks.config_problem(text, fallback=True) or checks.layer_problem(text):
            raise unsupported_model(name, problem)
        shape = _general_shape(architecture, whole)
        if problem := checks.shape_problem(shape) or checks.general_problem(shape, text):
            raise unsupported_model(name, problem)
        return shape
    if not (problem := checks.config_problem(text, fallback=False)):
        shape = _family_shape(architecture, whole)
        problem = (
            checks.shape_problem(shape)
            or checks.layer_problem(text, FAMILIES[architecture])
            or checks.family_problem(shape, text)
        )
    if problem:
        raise ConfigError(f"{name} has {problem}.")
    return replace(shape, max_positions=_scaled_max_positions(shape))


def _common_shape(architecture: str, whole: "PreTrainedConfig") -> ModelShape:
    text = whole.get_text_config()
    kv_heads, head_dim = _heads(text, SLIDING)
    dtype = whole.dtype or text.dtype
    return ModelShape(
        architecture=architecture,
        dtype=dtype and str(dtype).removeprefix("torch."),
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        layers=text.num_hidden_layers,
        heads=text.num_attention_heads,
        kv_heads=text.num_attention_heads if kv_heads is None else kv_heads,
        head_dim=text.hidden_size // max(text.num_attention_heads, 1) if head_dim is None else head_dim,
        max_positions=text.max_position_embeddings,
        ropes=({"rope_type": "none"},)
        * text.num_hidden_layers,  # on the Transformers fallback, the model's code applies RoPE
        windows=tuple(text.sliding_window if each == SLIDING else None for each in layer_types_of(text)),
    )


def _heads(text: "PreTrainedConfig", layer_type: str) -> tuple[int | None, int | None]:
    """The KV heads and their size. In Gemma 4 they depend on the layer's type."""
    if checks.varying_settings(text):
        types = layer_types_of(text)
        text = text.per_layer_config[types.index(layer_type) if layer_type in types else 0]
    return getattr(text, "num_key_value_heads", None), getattr(text, "head_dim", None)


def _general_shape(architecture: str, whole: "PreTrainedConfig") -> ModelShape:
    shape, rope = _common_shape(architecture, whole), getattr(whole.get_text_config(), "rope_parameters", None) or {}
    shape = replace(shape, kv_heads=shape.kv_heads or shape.heads)
    # Past the original context, transformers gives `longrope` other frequencies for every token in the step, and the
    # keys that are already cached would not match them.
    if rope.get("rope_type") == "longrope":
        return replace(shape, max_positions=rope.get("original_max_position_embeddings", shape.max_positions))
    return shape


def _family_shape(architecture: str, whole: "PreTrainedConfig") -> ModelShape:
    shape, text = _common_shape(architecture, whole), whole.get_text_config()
    shape = replace(
        shape,
        ropes=tuple(_rope(text, each) for each in layer_types_of(text)),
        intermediate_size=getattr(text, "intermediate_size", 0),  # Qwen3.5-MoE has no plain MLP
        norm_eps=text.rms_norm_eps,
        attention_scalar=getattr(text, "query_pre_attn_scalar", shape.head_dim),
        moe=_moe_shape(text),
        delta=_delta_shape(text) if FAMILIES[architecture].hybrid else None,
        tied_embeddings=any(getattr(each, "tie_word_embeddings", False) for each in (text, whole)),
        attention_bias=bool(getattr(text, "attention_bias", False)),
        mlp_bias=bool(getattr(text, "mlp_bias", False)),
        adjusts_scores=type(text).model_type == "gpt_oss" or bool(getattr(text, "attn_logit_softcapping", None)),
        settings={key: getattr(text, key, OLDER_DEFAULTS.get(key)) for key in FAMILIES[architecture].settings},
    )
    if type(text).model_type in GEMMA4_TYPES:
        full_heads = tuple(size or 0 for size in _heads(text, FULL))
        return replace(shape, attention_scalar=1, full_heads=full_heads, shared_layers=text.num_kv_shared_layers)
    return _with_latent_attention(shape, text) if type(text).model_type in LATENT_TYPES else shape


def _with_latent_attention(shape: ModelShape, text: "PreTrainedConfig") -> ModelShape:
    latent = LatentShape(text.q_lora_rank, text.kv_lora_rank, text.qk_nope_head_dim, text.v_head_dim)
    scalar, rope = text.qk_nope_head_dim + text.qk_rope_head_dim, text.rope_parameters
    if rope.get("rope_type") != "default" and rope.get("mscale_all_dim"):  # YaRN then sharpens the whole score
        scalar /= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 4
    return replace(shape, latent=latent, kv_heads=1, head_dim=text.qk_rope_head_dim, attention_scalar=scalar)


def _rope(text: "PreTrainedConfig", layer_type: str) -> Rope:
    """A config has either one set of settings, or one for each type of layer."""
    rope = dict(text.rope_parameters.get(layer_type, text.rope_parameters))
    if rope.get("rope_type") == "longrope" and rope.get("factor") is None:
        rope["factor"] = text.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def _moe_shape(text: "PreTrainedConfig") -> MoeShape | None:
    layers, model_type = frozenset(range(text.num_hidden_layers)), type(text).model_type
    if model_type in ("mixtral", "gpt_oss"):
        return MoeShape(text.num_local_experts, text.num_experts_per_tok, True, text.intermediate_size, layers)
    if model_type == "gemma4_text" and text.enable_moe_block:
        return MoeShape(text.num_experts, text.top_k_experts, True, text.moe_intermediate_size, layers)
    if model_type in ("glm4_moe", *LATENT_TYPES):
        size, routing = text.moe_intermediate_size, (text.n_group, text.topk_group, text.routed_scaling_factor)
        if model_type == "glm4_moe_lite":
            layers = frozenset(layer for layer in layers if text.mlp_layer_types[layer] == "sparse")
        else:
            layers -= set(range(text.first_k_dense_replace))
        experts, shared = (text.n_routed_experts, text.num_experts_per_tok), size * text.n_shared_experts
        return MoeShape(*experts, bool(text.norm_topk_prob), size, layers, shared, *routing)
    if model_type == "qwen3_5_moe_text":
        renormalize = True
    elif model_type in ("qwen3_moe", "qwen3_vl_moe_text", "qwen3_next"):
        renormalize, step = model_type == "qwen3_vl_moe_text" or text.norm_topk_prob, max(text.decoder_sparse_step, 1)
        layers = frozenset(layer for layer in layers - set(text.mlp_only_layers) if (layer + 1) % step == 0)
    else:
        return None
    shared = None if model_type in ("qwen3_moe", "qwen3_vl_moe_text") else text.shared_expert_intermediate_size
    return MoeShape(text.num_experts, text.num_experts_per_tok, renormalize, text.moe_intermediate_size, layers, shared)


def _delta_shape(text: "PreTrainedConfig") -> DeltaShape | None:
    layers = frozenset(layer for layer, each in enumerate(layer_types_of(text)) if each == LINEAR)
    heads = text.linear_num_key_heads, text.linear_num_value_heads
    dims = text.linear_key_head_dim, text.linear_value_head_dim
    return DeltaShape(*heads, *dims, text.linear_conv_kernel_dim, layers) if layers else None


def _scaled_max_positions(shape: ModelShape) -> int:
    """Many configs give the context from before RoPE scaling. Gemma's gives that after it."""
    rope = shape.ropes[0]
    if rope["rope_type"] == "yarn":
        return max(shape.max_positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if rope["rope_type"] == "linear" and not shape.architecture.startswith("Gemma"):
        return int(shape.max_positions * max(rope["factor"], 1))
    return shape.max_positions
