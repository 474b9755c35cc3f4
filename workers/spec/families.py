"""Which code runs a model: a family's own file, or transformers' on the Transformers fallback."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from vattn.workers.spec.errors import ConfigError, one_line
from vattn.workers.spec.files import Json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # transformers' layer types
GEMMA4_TYPES = ("gemma4_text", "gemma4_unified_text")  # the second has no experts and no per-layer embeddings


@dataclass(frozen=True)
class Family:
    model: str  # module:Class, in workers/models
    model_type: str  # transformers' name for its config
    activation: str = "silu"
    hybrid: bool = False  # its layers are Gated DeltaNet, or full attention with a gate
    partial_rope: bool = False  # RoPE may rotate only a head's first dimensions
    folds_cache_scales: bool = True  # K and V each come from a matrix of their own, which can take an FP8 cache's scale
    settings: tuple[str, ...] = ()  # what else its file reads of the config, as `ModelShape.settings`
    vision: str = ""  # if it takes images, its kind of vision tower and image processor


_qwen3_5 = partial(Family, hybrid=True, partial_rope=True)
_gemma4 = partial(
    Family,
    "gemma4:Gemma4",
    activation="gelu_pytorch_tanh",
    folds_cache_scales=False,
    settings=(
        "final_logit_softcapping",
        "attention_k_eq_v",
        "use_double_wide_mlp",
        "pad_token_id",
        "hidden_size_per_layer_input",
    ),
)
_latent = partial(Family, "deepseek_v3:DeepseekV3", folds_cache_scales=False, settings=("rope_interleave",))

FAMILIES = {
    "LlamaForCausalLM": Family("llama:Llama", "llama"),
    "MistralForCausalLM": Family("llama:Llama", "mistral"),
    "Ministral3ForCausalLM": Family("mistral3:Mistral3", "ministral3"),
    "Mistral3ForConditionalGeneration": Family("mistral3:Mistral3", "mistral3"),
    "MixtralForCausalLM": Family("mixtral:Mixtral", "mixtral"),
    "Qwen2ForCausalLM": Family("qwen2:Qwen2", "qwen2"),
    "Qwen3ForCausalLM": Family("qwen3:Qwen3", "qwen3"),
    "Qwen3MoeForCausalLM": Family("qwen3:Qwen3", "qwen3_moe"),
    "Qwen3VLForConditionalGeneration": Family("qwen3:Qwen3", "qwen3_vl", vision="qwen"),
    "Qwen3VLMoeForConditionalGeneration": Family("qwen3:Qwen3", "qwen3_vl_moe", vision="qwen"),
    "Idefics3ForConditionalGeneration": Family("llama:Llama", "idefics3", vision="smolvlm"),
    "SmolVLMForConditionalGeneration": Family("llama:Llama", "smolvlm", vision="smolvlm"),
    "Gemma2ForCausalLM": Family(
        "gemma2:Gemma2", "gemma2", "gelu_pytorch_tanh", settings=("attn_logit_softcapping", "final_logit_softcapping")
    ),
    "Gemma3ForCausalLM": Family("gemma3:Gemma3", "gemma3_text", "gelu_pytorch_tanh"),
    "Gemma3ForConditionalGeneration": Family("gemma3:Gemma3", "gemma3", "gelu_pytorch_tanh", vision="gemma3"),
    "Gemma4ForCausalLM": _gemma4("gemma4_text"),
    "Gemma4ForConditionalGeneration": _gemma4("gemma4", vision="gemma4"),
    "Gemma4UnifiedForCausalLM": _gemma4("gemma4_unified_text"),
    "Gemma4UnifiedForConditionalGeneration": _gemma4("gemma4_unified"),
    "Qwen3_5ForCausalLM": _qwen3_5("qwen3_5:Qwen3_5", "qwen3_5_text"),
    "Qwen3_5ForConditionalGeneration": _qwen3_5("qwen3_5:Qwen3_5", "qwen3_5", vision="qwen"),
    "Qwen3_5MoeForCausalLM": _qwen3_5("qwen3_5:Qwen3_5", "qwen3_5_moe_text"),
    "Qwen3_5MoeForConditionalGeneration": _qwen3_5("qwen3_5:Qwen3_5", "qwen3_5_moe", vision="qwen"),
    "Qwen3NextForCausalLM": _qwen3_5("qwen3_5:Qwen3Next", "qwen3_next"),
    "Phi3ForCausalLM": Family("phi3:Phi3", "phi3", partial_rope=True, folds_cache_scales=False),
    "Glm4MoeForCausalLM": Family("glm4_moe:Glm4Moe", "glm4_moe", partial_rope=True, settings=("use_qk_norm",)),
    "GptOssForCausalLM": Family("gpt_oss:GptOss", "gpt_oss", settings=("swiglu_limit",)),
    "DeepseekV3ForCausalLM": _latent("deepseek_v3"),
    "Glm4MoeLiteForCausalLM": _latent("glm4_moe_lite"),
}


def unsupported_model(name: str, problem: str) -> ConfigError:
    """The error for a model that neither a family nor the Transformers fallback can run."""
    return ConfigError(
        f"{name} has {problem}; vattn runs {', '.join(FAMILIES)}, and more slowly the other decoders in transformers "
        "that use its attention interface for plain causal attention. For embeddings and scores it also runs BERT, "
        "RoBERTa and XLM-RoBERTa."
    )


def identify(name: str, raw: Json) -> tuple[str, str]:
    """The model's architecture, and transformers' name for its config."""
    import transformers
    from transformers.models.auto import modeling_auto

    model_type, named = str(raw.get("model_type") or ""), raw.get("architectures") or []
    named = [str(each) for each in (named if isinstance(named, list) else [named])]
    if not (named or model_type):
        raise unsupported_model(name, "neither architectures nor a model_type in its config.json")
    decoder = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "")
    # A base model, such as LlamaModel, is its decoder without the head, which a tied model does not need.
    is_base = modeling_auto.MODEL_MAPPING_NAMES.get(model_type) in named
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    candidates = [decoder] if decoder and (not named or (is_base and not is_encoder)) else named
    for architecture, family in FAMILIES.items():
        if architecture in candidates:
            # A multimodal model's config may name its text model's class, and still nest that one's settings.
            return architecture, family.model_type.removesuffix("_text") if "text_config" in raw else family.model_type
    try:
        if decoder and decoder in candidates and getattr(transformers, decoder).is_backend_compatible():
            return decoder, model_type
    except (ImportError, AttributeError) as error:  # some models need libraries that are not installed
        raise unsupported_model(name, f"code that transformers cannot import ({one_line(error)})") from error
    raise unsupported_model(name, f"the architecture {', '.join(named) or model_type}")


def layer_types_of(text: "PreTrainedConfig") -> list[str]:
    if type(text).model_type == "llama":  # some of its configs carry a sliding_window that the model never used
        return [FULL for _ in range(text.num_hidden_layers)]
    all_alike = [FULL if getattr(text, "sliding_window", None) is None else SLIDING] * text.num_hidden_layers
    return list(getattr(text, "layer_types", None) or all_alike)
