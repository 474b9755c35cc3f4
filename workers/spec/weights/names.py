"""The names of a checkpoint's tensors."""

import re

# Model files use the names of a plain `...ForCausalLM`. A base model is saved without their `model.` prefix, and a
# multimodal one keeps its text model under `language_model` or `text_model`.
BODY_PREFIX = re.compile(
    r"^(model\.)?(language_model\.|text_model\.)?(model\.)?(?=(embed_tokens\w*|per_layer_\w+|layers|norm)\.)"
)
HEAD_PREFIX = re.compile(r"^language_model\.(?=lm_head\.)")

VISION = re.compile(r"^(model\.)?(vision_tower|vision_model|connector|visual|multi_modal_projector|embed_vision)\.")
# Tensors that a model may leave unread.
HARMLESS = re.compile(
    "|".join(
        [
            r"(^|\.)rotary_emb\.(inv_freq|cos_cached|sin_cached)$",  # RoPE's tables are computed from the config
            VISION.pattern,  # text never passes through these, or through the next
            r"^(model\.)?(audio_tower|embed_audio|vision_embedder)\.",
            r"^(model\.)?mtp\.",  # multi-token prediction, whose layers only draft tokens
            r"\.(input|output|activation)_(global_)?(scale|zero_point)$",  # activations get a scale for each token
            r"\.weight_shape$",  # a packed matrix's shape, which config.json gives too
            r"^t2d$",  # an EAGLE-3 head's mask of its draft tokens, which d2t lists too
            r"\.(q|k|v|kv|prob)_(scale|zero_point)$",  # these only suit attention's inputs to FP8's range
            r"\.weight_zero_point$",  # of symmetric weights, so they are zeros
        ]
    )
)


def standard_name(stored_name: str) -> str:
    return HEAD_PREFIX.sub("", BODY_PREFIX.sub("model.", stored_name))
