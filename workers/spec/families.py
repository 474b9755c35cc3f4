"""Which code runs a model: a family's own file, or transformers' on the general path."""

from dataclasses import dataclass
from typing import Any

from vattn.workers.spec.errors import ConfigError

FULL, SLIDING = "full_attention", "sliding_attention"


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


def refusal(name: str, problem: str) -> ConfigError:
    return ConfigError(
        f"{name} has {problem}; vattn runs {', '.join(FAMILIES)}, and more slowly the other decoders in transformers "
        "that use its attention interface for plain causal attention."
    )


def identify(name: str, raw: dict[str, Any]) -> tuple[str, str]:
    """The architecture, and transformers' name for its config."""
    model_type, named = str(raw.get("model_type") or ""), raw.get("architectures") or []
    named = [str(each) for each in (named if isinstance(named, list) else [named])]
    if not (named or model_type):
        raise refusal(name, "neither architectures nor a model_type in its config.json")
    for architecture, family in FAMILIES.items():
        if architecture in named or (not named and family.model_type == model_type):
            return architecture, family.model_type

    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    decoder = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if not (decoder and decoder in (named or [decoder]) and getattr(transformers, decoder).is_backend_compatible()):
        raise refusal(name, f"the architecture {', '.join(named) or model_type}")
    return decoder, model_type


def layer_types_of(parsed: Any) -> list[str]:
    if type(parsed).model_type == "llama":  # some of its configs carry a sliding_window that the model never used
        return [FULL for _ in range(parsed.num_hidden_layers)]
    alike = [FULL if getattr(parsed, "sliding_window", None) is None else SLIDING] * parsed.num_hidden_layers
    return list(getattr(parsed, "layer_types", None) or alike)
