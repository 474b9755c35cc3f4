"""A small random model of each family. Windows and original contexts are well below the tests' lengths."""

import copy

import torch
from safetensors.torch import load_file, save_file

from tests.support import TINY, save_random
from tests.text_models import change_json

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
GEMMA4 = {  # like the small models
    "num_hidden_layers": 5,
    "layer_types": [FULL, "sliding_attention", FULL, "sliding_attention", FULL],
    "sliding_window": 24,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 256,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_MOE = {  # the changes that make it like the one with experts
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", FULL],
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 48,
    "use_bidirectional_attention": "vision",
}
LATENT = {
    "num_key_value_heads": 8,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 32,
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
    "gemma2": {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 24,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma4_text": GEMMA4 | {"tie_word_embeddings": False},  # a tied random model only repeats its last token
    "gpt_oss": {
        "head_dim": 32,
        "sliding_window": 24,
        "rope_parameters": YARN | {"truncate": False},
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "intermediate_size": 64,
    },
    "deepseek_v3": GROUPED_EXPERTS | LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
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
    if model_type == "gpt_oss":
        with_biases_and_sinks(folder)
    return with_long_memory(folder) if model_type in HYBRIDS else folder


def with_long_memory(folder):
    """As transformers initialises them, most states last only a token or two, so that a lost one would hardly show."""
    tensors = load_file(path := f"{folder}/model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(".A_log"):
            tensors[name] = torch.linspace(-7, 0, len(tensor))[torch.randperm(len(tensor))]
    save_file(tensors, path, {"format": "pt"})
    return folder


def with_biases_and_sinks(folder):
    """The experts' biases start as zeros, and the sinks as too small to matter beside the scores."""
    tensors = load_file(path := f"{folder}/model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("_bias", ".sinks")):
            tensors[name] = 4 + torch.randn_like(tensor) if name.endswith(".sinks") else 0.2 * torch.randn_like(tensor)
    save_file(tensors, path, {"format": "pt"})


def save_mxfp4_gpt_oss(folder, **changes):
    """The folders of gpt-oss with its experts stored as published, and of its twin, which transformers widened."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, twin = (save_family(folder / name, "gpt_oss", **changes) for name in ("mxfp4", "twin"))
    stored, wide = (load_file(f"{each}/model.safetensors") for each in (packed, twin))
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = blocks = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
        stored[f"{name}_scales"] = scales = torch.randint(120, 123, blocks.shape[:3]).byte()
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    for each, tensors in (packed, stored), (twin, wide):
        save_file(tensors, f"{each}/model.safetensors", {"format": "pt"})
    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": left_out}
    change_json(folder / "mxfp4/config.json", quantization_config=quantization)
    return packed, twin
