"""Makes a small random model of any causal LM in transformers, from the defaults of its config.

Sizes are found by their names. The model keeps each kind of layer that the default has, and its windows and original
contexts become so short that a few dozen tokens pass them.
"""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

Settings = dict[str, Any]

VOCAB_SIZE, HIDDEN_SIZE, HEADS, POSITIONS = 256, 128, 4, 256
MIN_LAYERS, MAX_PARAMETERS = 3, 30_000_000
LAYERS = r"num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers|depth"
SIZES = {  # the first pattern that matches a setting's whole name gives its value
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"hidden_size|d_model|n_embd|emb_dim|embed(ding)?_(dim|size)|word_embed_proj_dim": HIDDEN_SIZE,
    r"\w*(moe|expert)\w*(intermediate|ffn)\w*(size|dim)|shared_intermediate_size": 48,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|d_inner|dff|dim_ff": 96,
    r"\w*(num_key_value_heads|num_kv_heads|kv_n_heads)": 2,
    r"\w*attention_heads|n_heads?|num_heads": HEADS,
    r"(qk_rope_)?head_dim|kv_channels|d_head": HIDDEN_SIZE // HEADS,
    r"rotary_dim": HIDDEN_SIZE // HEADS // 2,
    r"\w*lora_rank": 32,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_group|num_expert_groups?": 2,
    r"topk_group|first_k_dense_replace": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": POSITIONS,
    r"original_max_position_embeddings|floor_scale": 32,
    r"\w*window(_size)?|attention_chunk_size|index_topk": 24,
}
EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 16, "compress_ratio": 4}
SPECIAL: dict[str, Settings] = {  # by model type: what the patterns miss, or what has no default that runs
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": HIDDEN_SIZE},
    "blt_local_encoder": {"hidden_size_global": HIDDEN_SIZE},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "kolibri1_1": {"num_hidden_layers": 5, "index_num_heads": 2},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"hidden_size": HIDDEN_SIZE, "num_heads": 8, "head_dim": 32},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{key}": value for key, value in INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}


def small_settings(config: PreTrainedConfig) -> Settings:
    """The arguments that make a config like this one, but small."""
    if special := SPECIAL.get(config.model_type, {}):
        config = type(config)(**special)
    defaults, settings = config.to_dict(), dict[str, Any]()
    depth = next((value for key, value in defaults.items() if re.fullmatch(LAYERS, key) and value), 0)
    by_layer = {key: value for key, value in defaults.items() if isinstance(value, list) and len(value) == depth > 2}
    kept = _layers_to_keep(list(by_layer.values()), depth)
    for key, value in defaults.items():
        if isinstance(part := vars(config).get(key), PreTrainedConfig):
            settings[key] = small_settings(part) | {"model_type": part.model_type}
        elif key in by_layer:
            settings[key] = [_small(key, value[layer]) for layer in kept]
        elif re.fullmatch(LAYERS, key) and value:
            settings[key] = len(kept)
        elif key != "qk_head_dim" and (small := _small(key, value)) != value:  # the config computes that one
            settings[key] = small
    if defaults.get("num_key_value_heads", 0) == defaults.get("num_attention_heads"):  # some models allow nothing else
        settings["num_key_value_heads"] = HEADS
    if exceptions := defaults.get("per_layer_config"):
        settings["per_layer_config"] = {
            kept.index(int(layer)): {key: _in_proportion(own[key], defaults.get(key), settings.get(key)) for key in own}
            for layer, own in exceptions.items()
            if int(layer) in kept
        }
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    return settings | special


def _layers_to_keep(lists: list[list[Any]], depth: int) -> list[int]:
    """The first layer of each kind, and the first few in any case."""
    kinds = [[each[layer] for each in lists] for layer in range(depth)]
    return [layer for layer, kind in enumerate(kinds) if layer < MIN_LAYERS or kinds.index(kind) == layer]


def _in_proportion(own: Any, usual: Any, small: Any) -> Any:
    """A layer's own size shrinks as much as the other layers' does, so that it still differs from theirs."""
    return max(own * small // usual, 1) if type(own) is type(usual) is type(small) is int else own


def _small(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {inner: _small(str(inner), each) for inner, each in value.items()}
    if type(value) is not int:
        return value
    if re.match("image|video|audio", key) and "token" in key:  # it stays outside the vocabulary, or text could have it
        return value
    if re.search(r"token_(id|index)$", key):
        return value if value < VOCAB_SIZE else VOCAB_SIZE - 1
    return min(value, next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value))


def save_small_model(model_type: str, folder: Path) -> type[PreTrainedModel]:
    """Returns the class that loads it."""
    config_class = CONFIG_MAPPING[model_type]
    config = config_class(**small_settings(config_class()))
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    if model_class.config_class is type(text := config.get_text_config()):
        config = text
    with torch.device("meta"):
        if (parameters := model_class(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {parameters:,} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    # As transformers initialises them, many weights are 0 or 1, and attention is almost uniform. That hides mistakes.
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, HIDDEN_SIZE**-0.5 * 1.5)
        elif parameter.is_floating_point():
            parameter.data += 0.2 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("bias") and buffer.dim() == 1:  # a router's
            buffer.normal_(0, 0.2)
    model.save_pretrained(folder)
    return type(model)
