"""Reports stored tensors that the model does not use, since they often mean that config.json describes another one."""

import logging
import re
from collections.abc import Iterable

from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.weights.names import HARMLESS

log = logging.getLogger(__name__)

NAMES_SHOWN = 5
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
