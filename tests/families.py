"""A small random model of each family. Windows and original contexts are well below the tests' lengths."""

import copy

import torch
from safetensors.torch import load_file, save_file

from tests.support import TINY, save_random

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "tie_word_embeddings": True,
}
LINEAR, FULL = "linear_attention", "full_attention"
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,  # of which RoPE rotates a quarter
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 48,
}
HYBRIDS = {
    "qwen3_5_text": HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": HYBRID | SHARED_EXPERT | {"layer_types": [LINEAR, LINEAR, FULL]},
    "qwen3_next": HYBRID
    | SHARED_EXPERT
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "mlp_only_layers": [1]},
}
REAL_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}  # of the published hybrids
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
SMALL_IDS = {"pad_token_id": 0, "eos_token_id": 2}
GROUPED_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "routed_scaling_factor": 1.5,
}
FAMILIES = {
    "qwen2": {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"rope_parameters": YARN | {"beta_fast": 4, "truncate": False}, "head_dim": 32},
    "mistral": {"sliding_window": 33},
    "gemma3_text": GEMMA,
    "mixtral": {"num_local_experts": 4, "sliding_window": 50},
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
    **HYBRIDS,
    "ministral3": {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    # transformers takes the short factors for a sequence within the original context, and every test's is longer.
    "phi3": SMALL_IDS | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 4, "sliding_window": 70},
    "glm4_moe": GROUPED_EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
}
QWEN3_5_27B = {  # as published, without the settings that transformers has as its defaults
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "text_config": {
        "dtype": "bfloat16",
        "eos_token_id": 248044,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "full_attention_interval": 4,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    },
}


def save_family(folder, model_type, **changes):
    from transformers import AutoConfig

    folder = save_random(
        folder, AutoConfig.for_model(model_type, **copy.deepcopy(TINY | FAMILIES.get(model_type, {}) | changes))
    )
    return with_long_memory(folder) if model_type in HYBRIDS else folder


def with_long_memory(folder):
    """As transformers initialises them, most states last only a token or two, so that a lost one would hardly show."""
    tensors = load_file(path := f"{folder}/model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(".A_log"):
            tensors[name] = torch.linspace(-7, 0, len(tensor))[torch.randperm(len(tensor))]
    save_file(tensors, path, {"format": "pt"})
    return folder
