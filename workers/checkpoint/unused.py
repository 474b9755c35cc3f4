"""Reports stored tensors that the model does not use, since they often mean that config.json describes another one."""

import logging
import re
from collections.abc import Iterable

from vattn.workers.spec.model_config import ModelConfig

log = logging.getLogger(__name__)

NAMES_SHOWN = 5
HARMLESS = re.compile(
    "|".join(
        [
            r"(^|\.)rotary_emb\.(inv_freq|cos_cached|sin_cached)$",  # RoPE's tables are computed from the config
            # Text never passes through these.
            r"^(model\.)?(vision_tower|vision_model|connector|visual|multi_modal_projector)\.",
            r"^(model\.)?(audio_tower|embed_audio|embed_vision|vision_embedder)\.",
            r"^(model\.)?mtp\.",  # multi-token prediction, whose layers only draft tokens
            r"\.(input|output|activation)_(global_)?(scale|zero_point)$",  # activations get a scale for each token
            r"\.weight_shape$",  # a packed matrix's shape, which config.json gives too
            r"^t2d$",  # an EAGLE-3 head's mask of its draft tokens, which d2t lists too
            r"\.(q|k|v|kv|prob)_(scale|zero_point)$",  # these only suit attention's inputs to FP8's range
            r"\.weight_zero_point$",  # of symmetric weights, so they are zeros
        ]
    )
)

# A pooling model needs no head for tokens. BERT's "pooler" serves only a classifier, and its positions are computed.
HARMLESS_FOR_POOLING = re.compile(r"^(lm_head|cls|classifier|(bert\.|roberta\.)?pooler)\.|embeddings\.position_ids$")


def report_unused(model: ModelConfig, stored_names: Iterable[str]) -> None:
    # DeepSeek and GLM store their layer for multi-token prediction as one more of the model's.
    drafts = (f"model.layers.{model.layers}.",) if (model.config_json or {}).get("num_nextn_predict_layers") else ()
    names = sorted(name for name in stored_names if not (HARMLESS.search(name) or name.startswith(drafts)))
    names = [name for name in names if not (model.pooling and HARMLESS_FOR_POOLING.search(name))]
    if names:
        more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        log.warning(
            "%s stores tensors that the model in its config.json does not use: %s%s. "
            "They are ignored, so the output is wrong if the model was trained with them.",
            model.name,
            ", ".join(names[:NAMES_SHOWN]),
            more,
        )
