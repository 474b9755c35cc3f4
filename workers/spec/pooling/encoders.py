"""Reads the config of a BERT or RoBERTa encoder."""

import math
from dataclasses import dataclass
from typing import Any

from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import Json
from vattn.workers.spec.model_shape import ModelShape

ENCODERS = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}  # by model_type: how classes are named
CLASSIFIER = "ForSequenceClassification"
HEADS = ("Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER)  # All but the last are run without their head.
# Between the driver and an encoder, a token id has this bit set if its token type is 1, as in a pair's second text.
TOKEN_TYPE_BIT = 30


@dataclass(frozen=True)
class EncoderShape:
    """What an encoder has besides its `ModelShape`."""

    token_types: int
    padding_id: int | None  # RoBERTa's, whose positions count from the number after it. None for BERT.


def read_encoder(name: str, raw: Json) -> tuple[ModelShape, EncoderShape] | None:
    """None if the model is not one of these encoders."""
    if not (prefix := ENCODERS.get(str(raw.get("model_type")))) or raw.get("is_decoder"):
        return None
    named = raw.get("architectures") or [f"{prefix}Model"]
    architecture = str(named[0] if isinstance(named, list) else named)
    if architecture not in [prefix + head for head in HEADS]:
        return None

    def number(key: str, default: float | None = None, least: int = 1, kind: type = int) -> Any:
        value: Any = raw.get(key, default)
        if type(value) not in (int, kind) or not least <= value < math.inf:
            expected = "a whole number" if kind is int else "a number"
            raise ConfigError(f"{name} has {key} of {value!r}, which must be {expected} of at least {least}.")
        return value

    for key, supported in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
        if (raw.get(key) or supported) != supported:
            raise ConfigError(f"{name} has {key} of {raw[key]!r}; in an encoder, only {supported!r} is supported.")
    if raw.get("quantization_config"):
        raise ConfigError(f"{name} is quantised, and encoders run only unquantised.")
    hidden_size, heads = number("hidden_size"), number("num_attention_heads")
    if hidden_size % heads:
        raise ConfigError(f"{name} has {heads} attention heads, which do not divide its hidden_size of {hidden_size}.")
    padding_id = None if prefix == "Bert" else number("pad_token_id", 1, least=0)
    first_position = 0 if padding_id is None else padding_id + 1
    shape = ModelShape(
        architecture=architecture,
        dtype=raw.get("dtype") or raw.get("torch_dtype"),
        vocab_size=number("vocab_size"),
        hidden_size=hidden_size,
        layers=number("num_hidden_layers"),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        max_positions=number("max_position_embeddings", least=first_position + 1) - first_position,
        ropes=(),
        windows=(),  # No layer has a cache.
        intermediate_size=number("intermediate_size"),
        norm_eps=number("layer_norm_eps", 1e-12, least=0, kind=float),
    )
    return shape, EncoderShape(number("type_vocab_size", 2), padding_id)
