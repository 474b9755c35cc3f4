"""A small random model of each family. Windows and original contexts are well below the tests' lengths."""

import copy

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
}


def save_family(folder, model_type, **changes):
    from transformers import AutoConfig

    return save_random(
        folder, AutoConfig.for_model(model_type, **copy.deepcopy(TINY | FAMILIES.get(model_type, {}) | changes))
    )
